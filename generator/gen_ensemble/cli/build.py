from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import gen_ensemble
from gen_ensemble.cli import terminal


def build(
    spec: Annotated[Path, typer.Argument(help="The YAML spec.", show_default=False)],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="A folder or URL, instead of `output`.")] = None,
    root: Annotated[str | None, typer.Option(metavar="PATH", help="The repository's path in the container.")] = None,
    overrides: terminal.Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that were edited or added by hand.")] = False,
) -> None:
    """Write model_repository/ and the container files."""
    built = gen_ensemble.build(spec, out, root=root, overrides=overrides or (), force=force)
    differences = [text for texts in built.manifest.differences.values() for text in texts]
    for difference in dict.fromkeys(differences):
        terminal.note(f"intended difference: {difference}")
    for note in built.manifest.notes:
        terminal.note(note)
    contract = built.manifest.contract
    steps = " > ".join(f"{wired.step.name} ({wired.step.backend})" for wired in built.plan.steps)
    terminal.say(f"Built {built.manifest.entry}: {steps}")
    count = len(contract.inputs)
    terminal.say(f"{count} column{'s' * (count != 1)} in, {len(contract.outputs)} out; the sample request passed.")
    print(built.repository)
