from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

import gen_ensemble
from gen_ensemble.cli import terminal


def predict(
    repo: terminal.Repo,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A Parquet file.", show_default=False)],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the results here.")] = None,
) -> None:
    """Score rows without a server."""
    from gen_ensemble.runtime.files import read_rows, write_rows

    rows = read_rows(source)
    results = gen_ensemble.load(repo).predict(rows)
    if output:
        write_rows(results, output)
    else:
        for record in results.to_pylist():
            print(json.dumps(record, ensure_ascii=False, default=str))
    terminal.say(f"{len(rows):,} rows in, {len(results):,} out.")
