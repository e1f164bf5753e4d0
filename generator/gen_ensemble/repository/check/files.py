"""Files that are no longer what the build wrote."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from gen_ensemble.errors import Error, Problem
from gen_ensemble.repository.manifest import MANIFEST, digest, file_hash, files_in, is_ours, read_manifest

_REMEDY = "Copy the repository again, or build again with --force. To keep an edit, make it in the spec."


def changed_files(repository: Path) -> Iterator[Problem]:
    """A missing file or an unreadable manifest is left to `check_repository`."""
    if not is_ours(repository):
        return
    try:
        listed = read_manifest(repository).files
    except Error:
        return
    values = json.loads((repository / MANIFEST).read_bytes())
    if values.get("digest") != digest(values):
        yield Problem("this file was changed after the build", _REMEDY, str(repository / MANIFEST))
    for name, hashed in listed.items():
        if (repository / name).is_file() and file_hash(repository / name) != hashed:
            yield Problem("this file was damaged or changed after the build", _REMEDY, str(repository / name))
    # Other models may lie beside the built ones. Within one, a new version or file changes what is served.
    models = {name.partition("/")[0] for name in listed}
    for name in files_in(repository):
        if name not in listed and name.partition("/")[0] in models and not Path(name).name.startswith("."):
            yield Problem("the build did not write this file", "Remove it.", str(repository / name))
