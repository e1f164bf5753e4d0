"""The runners as files, for a Triton that has no gen-ensemble."""

from pathlib import Path

from gen_ensemble.repository.steps import Content
from gen_ensemble.runtime import runners

_PACKAGE = "gen_ensemble_runners"
_ENTRY = f'''"""Written by gen-ensemble."""

import os
import sys

sys.dont_write_bytecode = True
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

from {_PACKAGE}.triton_model import TritonPythonModel  # noqa: E402, F401
'''


def runner_files(backend: str) -> dict[str, Content]:
    """`model.py` and what it imports, for a Python step or a Python-based backend."""
    source = Path(runners.__file__).parent
    paths = [
        source / "__init__.py",
        source / "base.py",
        source / "triton_model.py",
        *source.glob(f"{backend}_*.py"),
    ]
    return {"model.py": _ENTRY.encode(), **{f"{_PACKAGE}/{path.name}": path for path in paths}}
