"""What becomes of a workflow's user functions, without a spec."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

from gen_ensemble.codegen.emit.sources import Sources
from gen_ensemble.errors import Error
from gen_ensemble.frontends.nvtabular.lower import Lowering
from gen_ensemble.spec.schema import Spec, WorkflowSpec


def lowered(folder: Path) -> Lowering:
    """As far as it goes: a column that cannot be compiled is left out."""
    with tempfile.TemporaryDirectory() as scratch:
        lowering = Sources(Spec(name="w", workflow=WorkflowSpec(path=str(folder))), Path(), Path(scratch)).lowering
    assert lowering
    for name in lowering.workflow.output.outputs:
        with contextlib.suppress(Error):
            lowering.output(name)
    return lowering
