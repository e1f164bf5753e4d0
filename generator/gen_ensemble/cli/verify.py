from __future__ import annotations

import dataclasses
import enum
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gen_ensemble.cli import terminal


class Original(str, enum.Enum):
    nvtabular = "nvtabular"
    model = "model"


def verify(
    repo: terminal.Repo,
    rows: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="Request rows. Default: generated edge rows.")
    ] = None,
    against: Annotated[
        list[Original] | None, Option(help="Insist on this original. nvtabular runs the real library, and the pickle.")
    ] = None,
    spec: Annotated[Path | None, Option(help="The spec that names the artifacts. Default: one near REPO.")] = None,
    overrides: terminal.Overrides = None,
    url: Annotated[str | None, Option(help="Also compare a running server with the local result.")] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the requests and their answers.")] = None,
    expect: Annotated[Path | None, Option(metavar="FILE", help="Compare with answers from --save.")] = None,
    as_json: terminal.Json = False,
) -> None:
    """Compare the repository with the original artifacts, or with a running server."""
    from gen_ensemble.data.source import Source, read_all
    from gen_ensemble.repository.manifest import find_repository, read_manifest
    from gen_ensemble.tools.verify import run
    from gen_ensemble.tools.verify.report import VerifyOptions

    repository = find_repository(Path(repo))
    originals = [original.value for original in against or ()]
    if "nvtabular" in originals:
        terminal.note("running the real NVTabular, which executes the workflow's pickle.")
    source = Source(rows, read_manifest(repository).contract.inputs) if rows else None
    table = read_all(source) if source else None
    for note in source.notes if source else ():
        terminal.note(note)
    report = run.verify(repository, VerifyOptions(table, originals, spec, overrides or (), url, save, expect))
    if as_json:
        print(json.dumps({"ok": not report.differences, **dataclasses.asdict(report)}, indent=2, ensure_ascii=False))
    else:
        for title in ("checked", "skipped", "intended"):
            print("".join(f"{title}: {line}\n" for line in getattr(report, title)), end="")
        print("\n".join(f"DIFFERENT: {difference}" for difference in report.differences) or "No differences.")
    raise typer.Exit(1 if report.differences else 0)
