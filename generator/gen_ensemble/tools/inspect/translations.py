"""What becomes of a workflow's user functions, without a spec."""

from __future__ import annotations

import contextlib
from pathlib import Path

from gen_ensemble.errors import Error
from gen_ensemble.frontends.artifacts import open_artifacts
from gen_ensemble.frontends.nvtabular.encoder import WorkflowEncoder
from gen_ensemble.frontends.nvtabular.lower import Lowering
from gen_ensemble.spec.schema import Spec, WorkflowSpec


def lowered(folder: Path) -> Lowering:
    """Compiles the workflow as far as it goes. A column that cannot be compiled is left out."""
    encoder = open_artifacts(Spec(name="w", workflow=WorkflowSpec(path=str(folder))), Path()).encoder
    assert isinstance(encoder, WorkflowEncoder)
    lowering = encoder.on_its_own().lowering
    for name in encoder.outputs:
        with contextlib.suppress(Error):
            lowering.output(name)
    return lowering
