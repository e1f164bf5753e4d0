"""Paths that will not lead anywhere in the container."""

from __future__ import annotations

import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gen_ensemble.errors import Problem
from gen_ensemble.repository import relocation


def check_paths(repository: Path, root: str | None) -> Iterator[Problem]:
    """Without a root, the one that most paths agree on is taken."""
    for link in repository.rglob("*"):
        if link.is_symlink() and not (link.exists() and link.resolve().is_relative_to(repository.resolve())):
            yield Problem("this link leads out of the repository, or nowhere", "Copy its target here.", str(link))
    try:
        mentions = [
            mention for mention in relocation.mentions(repository) if "cache" not in mention.key
        ]  # caches are made at run time
    except relocation.Unmovable:
        return  # reported where the file is parsed
    roots = Counter(pair[0] for mention in mentions if (pair := relocation.split(repository, mention.path)))
    root = (
        root.rstrip("/") if root else next((name for name, _ in roots.most_common() if name.startswith("/")), "/models")
    )
    for mention in mentions:
        path = posixpath.normpath(mention.path)
        where = str(mention.file)
        local = repository / path.removeprefix(root).lstrip("/")
        if not (path + "/").startswith(root + "/"):
            remedy = f"Put the file in the repository, and run `gen-ensemble relocate` with --root {root}."
            yield Problem(f"{mention.key} names {mention.path}, which is outside the root {root}", remedy, where)
            continue
        for needed in [local / "key", local / "emb_vector"] if mention.key == "sparse_files" else [local]:
            if not os.path.exists(needed):
                cause = f"{mention.key} needs {needed.relative_to(repository)}, which is not in the repository"
                yield Problem(cause, "Copy it there, or mend the path.", where)
