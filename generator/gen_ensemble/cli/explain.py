from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from gen_ensemble.cli import reading, terminal
from gen_ensemble.errors import Error

# Each user costs a pass over the whole catalogue, and all the rows are held in memory.
_MOST_ROWS = 100_000
_SHOWN_USERS = 10


def explain(
    context: Context,
    repo: Annotated[str, Argument(metavar="REPO", help="A model_repository or published folder, or its URL.")],
    source: reading.Input,
    items: Annotated[list[str] | None, Option("--item", metavar="ID", help="Also explain this item.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each user.")] = False,
    names: reading.Names = None,
    delimiter: reading.Delimiter = None,
    unquoted: reading.Unquoted = False,
    decimal: reading.Decimal = None,
    date_format: reading.DateFormat = None,
    hexadecimal: reading.Hex = None,
    criteo: reading.Criteo = False,
    keep_empty_rows: reading.KeepEmptyRows = False,
) -> None:
    """Say why each user gets their items, and why not others."""
    from gen_ensemble.data.source import Source, read_all
    from gen_ensemble.data.writers import json_text, writing
    from gen_ensemble.repository.manifest import find_repository, read_manifest
    from gen_ensemble.runtime.ensemble import Ensemble
    from gen_ensemble.runtime.explain.explainer import Explainer
    from gen_ensemble.tools.explain import show

    repository = find_repository(Path(terminal.one_build(context, repo)))
    dialect = reading.dialect(names, delimiter, unquoted, decimal, date_format, hexadecimal, criteo, keep_empty_rows)
    manifest = reading.with_live_columns(read_manifest(repository), source, dialect, None)
    contract = manifest.contract
    explainer = Explainer(repository, Ensemble(repository, manifest.entry, manifest.root), contract)
    rows = read_all(Source(source, contract.inputs, dialect), _MOST_ROWS + 1)
    if len(rows) > _MOST_ROWS:
        raise Error(
            f"explain takes at most {_MOST_ROWS:,} rows", "Keep the users that you are asking about.", where=source
        )
    explanations = explainer.explain(rows, contract, items or ())
    with writing("standard output"):
        if as_json:
            print("".join(json_text(explanation) + "\n" for explanation in explanations), end="")
        else:
            show(explanations[:_SHOWN_USERS])
    if not as_json and len(explanations) > _SHOWN_USERS:
        terminal.note(f"These are the first {_SHOWN_USERS} of {len(explanations):,} users. Use --json for all.")
