from __future__ import annotations

import itertools
import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

import gen_ensemble
from gen_ensemble.cli import terminal


def inspect(
    target: Annotated[Path, typer.Argument(metavar="PATH", help="A spec, any Triton repository or a saved workflow.")],
    as_json: terminal.Json = False,
    as_mermaid: Annotated[bool, typer.Option("--mermaid", help="Print the graph as a Mermaid diagram.")] = False,
    overrides: terminal.Overrides = None,
) -> None:
    """Show the tensors, steps, operators and vocabularies, and how to call the model."""
    from gen_ensemble.guide import overview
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
    print(
        json.dumps(found, indent=2, ensure_ascii=False)
        if as_json
        else overview.mermaid(found)
        if as_mermaid
        else _view(found)
    )


def _view(found: dict[str, Any]) -> str:
    lines = []
    for key, value in found.items():
        title = (
            typer.style(key.replace("_", " ").capitalize(), bold=True)
            if terminal.styled()
            else key.replace("_", " ").capitalize()
        )
        if key in ("inputs", "outputs"):
            alike = itertools.groupby(value, lambda one: f"{one['type']} {one['shape']}")
            lines += ["", title, *(f"  {kind:<18} {', '.join(one['name'] for one in group)}" for kind, group in alike)]
        elif key == "steps":
            lines += ["", title]
            for one in value:
                batches = f", batches up to {one['max_batch_size']}" if one["max_batch_size"] else ""
                lines.append(f"  {one['name']}: {one['backend']}{batches}")
        elif key in ("curl", "python"):
            lines += ["", title, value.rstrip()]
        elif value and key not in ("nodes", "edges"):
            items = [f"{name} {size:,}" for name, size in value.items()] if isinstance(value, dict) else value
            lines.append(f"{title}: {items if isinstance(items, str) else ', '.join(items)}")
    return "\n".join(lines)
