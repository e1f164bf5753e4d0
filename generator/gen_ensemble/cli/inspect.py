from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import gen_ensemble
from gen_ensemble.cli import terminal


def inspect(
    target: Annotated[Path, typer.Argument(metavar="PATH", help="A spec, any Triton repository or a saved workflow.")],
    as_json: terminal.Json = False,
    as_mermaid: Annotated[bool, typer.Option("--mermaid", help="Print the graph as a Mermaid diagram.")] = False,
    overrides: terminal.Overrides = None,
) -> None:
    """Show the tensors, the graph, where each column comes from, and how to call the model."""
    from gen_ensemble.guide import diagram, overview, page
    from gen_ensemble.repository.manifest import REPOSITORY, find_repository
    from gen_ensemble.spec.load import load_spec

    if target.is_file():
        spec = load_spec(target, overrides or ())[0]
        with tempfile.TemporaryDirectory() as scratch:
            built = gen_ensemble.build(target, scratch, overrides=overrides or ())
            found = overview.of_repository(
                Path(built), str(target.parent / (spec.output or f"build/{spec.name}") / REPOSITORY)
            )
    elif (target / "metadata.json").is_file():
        found = overview.of_workflow(target)
    else:
        found = overview.of_repository(find_repository(target), str(find_repository(target)))
    if as_json:
        print(json.dumps(found, indent=2, ensure_ascii=False))
    elif as_mermaid:
        print(diagram.mermaid(found))
    else:
        print(page.page(found, lambda title: typer.style(title, bold=True) if terminal.styled() else title))
