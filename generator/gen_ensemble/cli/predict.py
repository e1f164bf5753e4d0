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
    from gen_ensemble.runtime.rows import conform
    from gen_ensemble.runtime.scoring import score

    rows = read_rows(source)
    pipeline = gen_ensemble.load(repo)
    contract = pipeline.manifest.contract
    scored = score(conform(rows, contract.inputs), contract, pipeline.ensemble)
    results = scored.results
    if output:
        write_rows(results, output)
    else:
        for record in results.to_pylist():
            print(json.dumps(record, ensure_ascii=False, default=str))
    terminal.say(f"{len(rows):,} rows in, {len(results):,} out, {scored.dropped:,} dropped.")
