"""merlin-systems' own workflow step, with the C++ Categorify that release 23.8 leaves switched off."""

import functools
from typing import Any

import pandas as pd
from merlin.dag.node import iter_nodes
from merlin.systems.triton.models import workflow_model
from nvtabular.ops import Categorify


def _transform(compiled: Any, selector: Any, frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(compiled.transform(selector, {name: frame[name].to_numpy() for name in selector.names}))


class TritonPythonModel(workflow_model.TritonPythonModel):
    def initialize(self, args: dict[str, str]) -> None:
        super().initialize(args)
        for node in set(iter_nodes([self.workflow.output_node])):
            if isinstance(node.op, Categorify):
                compiled = node.op.inference_initialize(node.selector, self.model_config)
                node.op.transform = functools.partial(_transform, compiled)
