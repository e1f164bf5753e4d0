"""Opens a folder that `Workflow.save` wrote, in either of its two formats."""

from __future__ import annotations

import json
import pickle
import struct
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gen_ensemble.errors import Error
from gen_ensemble.frontends.nvtabular.graph_json import read_graph_json
from gen_ensemble.frontends.nvtabular.pickled import read_pickled
from gen_ensemble.frontends.nvtabular.proven import proven_types
from gen_ensemble.frontends.nvtabular.saved import Workflow
from gen_ensemble.frontends.nvtabular.tables import COPY_AGAIN

T = TypeVar("T")

_READERS = {"graph.json": read_graph_json, "workflow.pkl": read_pickled}
# The readers raise these errors for a file that is cut short or holds something else.
_DAMAGE = (
    pickle.UnpicklingError, struct.error, EOFError, ValueError, LookupError, AttributeError, TypeError,
    RecursionError, OverflowError, MemoryError,
)  # fmt: skip


def is_workflow(folder: Path) -> bool:
    return (folder / "metadata.json").is_file() and any((folder / name).is_file() for name in _READERS)


def read_workflow(folder: Path) -> Workflow:
    name = next((name for name in _READERS if (folder / name).is_file()), None)
    if name is None:
        raise Error(
            "there is no workflow.pkl or graph.json here", "Give the folder that `Workflow.save` wrote.", where=folder
        )
    output = parse_file(folder / name, _READERS[name])
    versions = parse_file(folder / "metadata.json", lambda data: dict(json.loads(data)["versions"]))
    return Workflow(folder, output, versions, proven_types(Workflow(folder, output, versions)))


def parse_file(path: Path, reader: Callable[[bytes], T]) -> T:
    """Read a file with `reader`, and turn any failure into an error that names the file."""
    try:
        return reader(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read this file: {error.strerror}", COPY_AGAIN, where=path) from error
    except _DAMAGE as error:
        detail = str(error) if type(error) is ValueError else "it is truncated, or holds something else"
        raise Error(f"not a saved NVTabular workflow: {detail}", COPY_AGAIN, where=path) from error
