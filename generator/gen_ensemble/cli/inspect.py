from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import gen_ensemble
from gen_ensemble.cli import terminal
from gen_ensemble.errors import SpecError


def inspect(
    target: Annotated[Path, typer.Argument(metavar="PATH", help="A spec, any Triton repository or a saved workflow.")],
    as_json: terminal.Json = False,
    as_mermaid: Annotated[bool, typer.Option("--mermaid", help="Print the graph as a Mermaid diagram.")] = False,
    show_plan: Annotated[
        bool, typer.Option("--plan", help="Print the logical plan, before and after optimization.")
    ] = False,
    request: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a request for curl.")] = None,
    perf_data: Annotated[Path | None, typer.Option(metavar="FILE", help="Write perf_analyzer's --input-data.")] = None,
    rows: Annotated[str | None, typer.Option(metavar="INPUT", help="Make those of these rows.")] = None,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="With --rows: rows or sessions in a request.")] = 8,
    overrides: terminal.Overrides = None,
) -> None:
    """Show the tensors, the graph, where each column comes from, and how to call the model."""
    from gen_ensemble.deploy.releases.reading import open_build
    from gen_ensemble.repository.manifest import REPOSITORY
    from gen_ensemble.spec.load import load_spec
    from gen_ensemble.tools.inspect import diagram, overview, page, plans, requests

    def write_requests(repository: Path) -> None:
        if request or perf_data:
            found.update(requests.write(repository, found, request, perf_data, rows, batch))

    if rows and not (request or perf_data):
        raise SpecError("nothing would be made of these rows", "Add --request or --perf-data.", where="--rows")
    if target.is_file():
        spec = load_spec(target, overrides or ())[0]
        with tempfile.TemporaryDirectory() as scratch:
            built = gen_ensemble.build(target, scratch, overrides=overrides or ())
            found = overview.of_repository(
                Path(built), str(target.parent / (spec.output or f"build/{spec.name}") / REPOSITORY)
            )
            write_requests(Path(built))
    elif (target / "metadata.json").is_file():
        if request or perf_data:
            raise SpecError("a saved workflow takes no requests", "Give a spec or a repository.", where=target)
        found = overview.of_workflow(target)
    else:
        with open_build(str(target)) as build:
            found = overview.of_repository(build.repository, build.location)
            write_requests(build.repository)
    if as_json:
        print(json.dumps(found, indent=2, ensure_ascii=False))
    elif show_plan:
        print(plans.before_and_after(found, target))
    elif as_mermaid:
        print(diagram.mermaid(found))
    else:
        print(page.page(found, lambda title: typer.style(title, bold=True) if terminal.styled() else title))
