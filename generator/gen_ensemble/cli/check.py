from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from gen_ensemble.cli import terminal


def check(
    repo: terminal.WholeRepo,
    image: Annotated[str | None, typer.Option(help="The image to check against. Default: the manifest's.")] = None,
    root: Annotated[str | None, typer.Option(metavar="PATH", help="The repository's path in the container.")] = None,
    as_json: terminal.Json = False,
) -> None:
    """Find what would stop any Triton repository from working."""
    from gen_ensemble.repository.check import check_repository
    from gen_ensemble.repository.check.files import changed_files
    from gen_ensemble.repository.manifest import find_repository
    from gen_ensemble.runtime.loading import loading_problems

    repository = find_repository(Path(repo))
    problems = check_repository(repository, image, root)
    problems += loading_problems(repository, problems)
    problems += changed_files(repository)
    if as_json:
        findings = [{"where": problem.where, "cause": problem.cause, "remedy": problem.remedy} for problem in problems]
        print(json.dumps({"ok": not problems, "findings": findings}, indent=2, ensure_ascii=False))
    else:
        print("\n".join(map(str, problems)) or "No problems found.")
    raise typer.Exit(1 if problems else 0)
