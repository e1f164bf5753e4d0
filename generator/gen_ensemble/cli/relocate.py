from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gen_ensemble.cli import terminal
from gen_ensemble.errors import Error, SpecError


def relocate(
    repo: Annotated[Path, typer.Argument(metavar="REPO", help="A local Triton repository.", show_default=False)],
    root: Annotated[str, typer.Option(metavar="PATH", help="Where it will lie in the container.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the changes and make none.")] = False,
) -> None:
    """Rewrite the absolute paths of any Triton repository for another root."""
    from gen_ensemble.repository import relocation
    from gen_ensemble.repository.manifest import find_repository

    if not root.startswith("/") or not root.strip("/") or not root.isprintable():
        raise SpecError(f"{root!r} is not an absolute path to a folder", "For example: /models", where="--root")
    repository = find_repository(repo)
    if not any(repository.glob("*/config.pbtxt")):
        raise Error("there are no models here", "Give the folder that holds the model folders.", where=repository)
    try:
        changes = relocation.relocate(repository, root, dry_run)
    except relocation.Unmovable as error:
        raise Error(str(error)) from error
    for mention, new in changes:
        print(f"{mention.file.relative_to(repository)}: {mention.key}: {mention.path} -> {new}")
    terminal.say(f"{len(changes)} paths {'would change' if dry_run else 'changed'}.")
