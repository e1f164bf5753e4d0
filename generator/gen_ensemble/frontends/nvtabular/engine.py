"""`engine: nvtabular`: a Python step that runs the real library.

The workflow is still lowered, with placeholders for what cannot be compiled. That decides the tensors, so that
they are those of the compiled engine. Each column is then read from the Python step instead.
"""

from __future__ import annotations

import importlib.metadata
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from gen_ensemble import extras
from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import INT64, DType, Field, TypeHint, default_marker, is_nan
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.frontends.nvtabular.lower import Lowering
from gen_ensemble.frontends.nvtabular.traits import request_zone
from gen_ensemble.repository.images import LAST_WITH_NVTABULAR, known_image
from gen_ensemble.repository.steps import Content, Step, Tensor
from gen_ensemble.runtime.bundle import runner_files
from gen_ensemble.runtime.runners import RUNNER_PARAMETER

RELEASE = [23, 8]
# Unpinned, NVTabular installs and then fails on import. These have wheels for Python 3.9 to 3.11.
_PINS = (
    "nvtabular==23.8.0", "merlin-core==23.8.0", "merlin-dataloader==23.8.0", "numpy==1.26.4", "pandas==1.5.3",
    "pyarrow==14.0.2", "dask==2023.7.1", "distributed==2023.7.1", "dask-cuda==23.8.0", "numba==0.60.0",
    "setuptools==79.0.1", "mmh3==5.2.0",
)  # fmt: skip
PYTHONS = ("3.9", "3.10", "3.11")
# Of the step's own outputs.
_PREFIX = "nvt:"
_KEY = ("workflow", "engine")


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def runs_nvtabular(step: Step) -> bool:
    return step.parameters.get(RUNNER_PARAMETER) == "nvtabular"


class Engine:
    def __init__(
        self, lowering: Lowering, raw: JoinedTables, request: Request, modules: Sequence[Path], name: str
    ) -> None:
        self._lowering, self._modules, self._raw, self._request = lowering, modules, raw, request
        self._call = raw.graph.call("nvtabular", lambda: self._step(name))
        self._outputs: dict[str, Field] = {}
        self._reads: dict[str, Field] = {}
        self._rows: dict[object, RowSpace] = {}
        workflow = lowering.workflow
        saved, pickle = workflow.versions.get("nvtabular", "unknown"), workflow.folder / "workflow.pkl"
        remedy = "Use the compiled engine with `workflow.functions`, or fit and save the workflow again"
        if _release(saved) != RELEASE or not pickle.exists():
            cause = f"this engine runs the released NVTabular 23.08, which cannot load a workflow saved by {saved}"
            raise SpecError(cause, f"{remedy} with 23.08.", key=_KEY)
        extras.locate("nvtabular", "nvtabular")
        if _release(importlib.metadata.version("nvtabular")) != RELEASE:
            raise Error("this engine needs NVTabular 23.08. Run: pip install '.[nvtabular]'")
        # Bytecode loads only in the Python that wrote it.
        python = ".".join(map(str, _release(workflow.versions.get("python", ""))))
        self.python = python if b"CodeType" in pickle.read_bytes() else None
        if self.python not in (None, running := "{}.{}".format(*sys.version_info)):
            cause = f"the workflow holds bytecode for Python {python}, and this is {running}"
            raise SpecError(cause, f"Build with Python {python}.\n{remedy}.", key=_KEY)

    def column(self, name: str) -> Column:
        planned = self._lowering.output(name)
        features = [feature for feature in self._raw.read_features if feature in self._lowering.workflow.inputs]
        for raw in [*self._raw.fields, *features]:
            self._reads[raw], values = self._raw.tensors(raw)
            for tensor, value in zip(self._reads[raw].tensors(), values, strict=True):
                self._call.feed(tensor, value, value.shape)
        return self._read(name, planned, self._rows_like(planned.rows))

    def _result(self, name: str, dtype: DType, shape: Sequence[int]) -> Value:
        """The library runs the whole workflow, so whatever holds of a planned column holds of this."""
        value = self._call.result(_PREFIX + name, dtype, shape)
        for fact in value.graph.facts():
            value.graph.note(value, fact)
        return value

    def _read(self, name: str, planned: Column, rows: RowSpace) -> Column:
        marker = None if planned.null is None else default_marker(planned.dtype)
        marker = planned.marker if planned.marker is not None and not planned.timestamp else marker
        self._outputs[name] = field = Field(name, planned.type, planned.offsets is not None, marker)
        values = self._result(f"{name}__values", field.dtype, [-1] if field.is_list else [-1, 1])
        offsets = self._result(f"{name}__offsets", INT64, [-1]) if field.is_list else None
        if offsets:
            offsets = self._request.with_rows(name, offsets, rows.count + 1)
        else:
            values = self._request.with_rows(name, values, rows.count.append([1]))
        null = None if marker is None else values.equals(marker)
        return replace(planned, values=values, rows=rows, offsets=offsets, null=null, marker=marker)

    def _rows_like(self, planned: RowSpace) -> RowSpace:
        if planned.position is None:
            return planned
        if planned.count not in self._rows:
            position, weight = (self._result(name, INT64, [-1]) for name in ("position", "weight"))
            rows = RowSpace(position.size(), planned.bound, planned.root, position, weight=planned.weight and weight)
            self._rows[planned.count] = rows
            for name, key in planned.keys.items():
                if key.source:
                    sent = self._raw.column(key.source, TypeHint(key.type)).within(rows)
                    rows.keys[name] = replace(sent, null=None, marker=None)
                else:
                    rows.keys[name] = self._read(name, key, rows)
        return self._rows[planned.count]

    def _zone(self, field: Field) -> str | None:
        saved = self._lowering.workflow.saved_inputs.get(field.name)
        zoned = saved and saved.type is None and field.type == "timestamp" and not field.is_list
        return request_zone(self._lowering, field.name) if zoned else None

    def _step(self, name: str) -> Step:
        lowering, declared = self._lowering, self._lowering.workflow.inputs
        reads = list(self._reads.values())

        def described(field: Field) -> dict[str, object]:
            saved = declared[field.name].type if field.name in declared else None
            return asdict(field) | {"saved": saved or field.type, "null": None if is_nan(field.null) else field.null}

        unused = [
            Field(key, column_hint.type or "int64", column_hint.is_list)
            for key, column_hint in declared.items()
            if key not in {f.name for f in reads}
        ]
        settings = {
            "python": self.python,
            "max_rows": self._request.max_rows,
            "drop_rows": lowering.drop_rows,
            "hash": lowering.hash,
            "zones": {field.name: zone for field in reads if (zone := self._zone(field))},
            "orders": lowering.orders,
            "inputs": list(map(described, reads)),
            "unused": list(map(described, unused)),
            "outputs": list(map(described, self._outputs.values())),
        }
        files: dict[str, Content] = {
            **runner_files("nvtabular"),
            **{f"modules/{path.name}": path for path in self._modules},
            "workflow": lowering.workflow.folder,
            "settings.json": json.dumps(settings, indent=2).encode(),
        }
        value = self._raw.graph.value
        inputs, outputs = (
            tuple(Tensor(own, value(shared).dtype, value(shared).shape) for own, shared in side.items())
            for side in (self._call.inputs, self._call.outputs)
        )
        return Step(
            name,
            "python",
            inputs,
            outputs,
            files,
            parameters={RUNNER_PARAMETER: "nvtabular"},
            packages=_PINS,
            python=self.python,
            role="workflow",
        )

    def notes(self, reference: str) -> tuple[str, ...]:
        """Raises if NVTabular cannot be installed in the image at all."""
        image = known_image(reference)
        if image and image.python not in PYTHONS:
            cause = f"NVTabular's dependencies cannot be installed in this image's Python {image.python}"
            raise SpecError(cause, f"Use {LAST_WITH_NVTABULAR}.", key=("target", "image"))
        runs = "engine: nvtabular executes the workflow's pickle, here and on the server."
        if not image or self.python in (None, image.python):
            return (runs,)
        return runs, (
            f"The workflow holds bytecode for Python {self.python}, but {reference} has {image.python}. `predict` and "
            f"`serve` work; the Docker build will stop. Give `target.image` one with Python {self.python}, save the "
            f"workflow under {image.python}, or use the compiled engine with `workflow.functions`."
        )
