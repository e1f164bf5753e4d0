"""Optional dependencies, imported only when used."""

import importlib
import importlib.util
from typing import Any

from gen_ensemble.errors import Error


def locate(package: str, extra: str) -> str:
    """The file of an optional package, without importing it."""
    found = importlib.util.find_spec(package)
    if found is None:
        raise Error(f"{package} is not installed. In the gen-ensemble checkout, run: pip install '.[{extra}]'")
    return found.origin or ""


def require(module: str, extra: str) -> Any:
    locate(module, extra)
    return importlib.import_module(module)
