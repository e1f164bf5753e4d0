"""What the emitters of all nodes share."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from gen_ensemble.codegen.emit.relation import Relation
from gen_ensemble.codegen.features import BoundEncoder
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.sample_rows import SampleRows
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.lookups import JoinedTables, TableSetup
from gen_ensemble.data.columns import INT64
from gen_ensemble.ir.artifacts import Encoder
from gen_ensemble.ir.plan import Input, Plan, PlanNode
from gen_ensemble.repository.explanation import ASKED_USER
from gen_ensemble.repository.steps import Step


class EmitContext:
    def __init__(
        self,
        plan: Plan,
        fuses: Callable[[Step], bool],
        scratch: Path,
        emit: Callable[[EmitContext, PlanNode], Relation],
    ) -> None:
        """`scratch` lasts until the steps are written."""
        (request,) = plan.nodes(Input)
        self.plan = plan
        self.fuses = fuses
        self.column_types = plan.column_types
        self.graph = Graph()
        self.request = Request(self.graph, plan.column_types.describe, request.max_rows, request.limited_by)
        self.samples = SampleRows(self.request, plan.sample, plan.column_types.sampled, self.check_features)
        # Only `explain.onnx` has this input, so nothing that reads it is served.
        self.asked_user = self.graph.input(ASKED_USER, INT64, [1])
        self.notes: list[str] = []
        # An encoder is bound once, so that what its nodes have in common is compiled once.
        self.features: BoundEncoder | None = None
        # Every table that was joined or scanned. Those that something has read are packaged at the end.
        self.tables: list[JoinedTables | Catalog] = []
        self._scratch = scratch
        self._emit = emit
        self._relations: dict[PlanNode, Relation] = {}

    def relation(self, node: PlanNode) -> Relation:
        """Emits a node, unless another parent has done that."""
        if node not in self._relations:
            self._relations[node] = self._emit(self, node)
        return self._relations[node]

    def bind(self, encoder: Encoder, request_tables: JoinedTables) -> BoundEncoder:
        self.features = self.features or encoder.bind(self.request, request_tables)
        assert self.features
        return self.features

    def check_features(self) -> None:
        if self.features:
            self.features.check()

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def table_setup(self) -> TableSetup:
        return TableSetup(self.column_types.describe_stored, self.new_folder(), self.samples.for_live_table)
