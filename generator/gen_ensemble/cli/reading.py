"""What the commands that read rows share."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gen_ensemble.cli import terminal
from gen_ensemble.errors import SpecError

if TYPE_CHECKING:
    from gen_ensemble.data.cells import Dialect
    from gen_ensemble.data.contract import Contract
    from gen_ensemble.repository.manifest import Manifest

Input = Annotated[str, Argument(metavar="INPUT", help="Parquet, CSV, TSV or JSON Lines: a file, folder, glob or URL.")]
Url = Annotated[str | None, Option(help="Score on a running server: http://, grpc:// or a Vertex AI endpoint.")]
Workers = Annotated[int, Option(min=1, max=256, metavar="N", help="Threads or processes, for a large input.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Rejects = Annotated[Path | None, Option(metavar="FILE", help="List bad rows here, and carry on.")]
RawText = Annotated[bool, Option("--raw-text", help="In CSV and TSV, put no ' before text that looks like a formula.")]
Names = Annotated[str | None, Option(metavar="A,B{1..3}", help="The columns of a text file that has no header.")]
Delimiter = Annotated[str | None, Option(metavar="CHAR", help="Default: recognised from the header.")]
Unquoted = Annotated[bool, Option("--unquoted", help="Quotes in a text file are plain text.")]
Decimal = Annotated[str | None, Option(metavar="CHAR", help="The decimal mark, `.` or `,`, where it is ambiguous.")]
DateFormat = Annotated[str | None, Option(metavar="FORMAT", help="Such as %d/%m/%Y, where it is ambiguous.")]
Hex = Annotated[list[str] | None, Option("--hex", metavar="GLOB", help="Columns whose integers are hexadecimal.")]
KeepEmptyRows = Annotated[bool, Option("--keep-empty-rows", help="A line of empty cells is a row of nulls.")]
Criteo = Annotated[bool, Option("--criteo", help="Raw Criteo TSV: --names 'label,I{1..13},C{1..26}' --hex 'C*'.")]


def dialect(
    names: str | None,
    delimiter: str | None,
    unquoted: bool,
    decimal: str | None,
    date_format: str | None,
    hexadecimal: list[str] | None,
    criteo: bool,
    keep_empty_rows: bool,
) -> Dialect:
    from gen_ensemble.data.cells import Dialect

    delimiter = {"\\t": "\t", "tab": "\t"}.get(delimiter or "", delimiter)
    if decimal not in (None, ".", ",") or len((delimiter or ",").encode()) != 1:
        raise SpecError("--decimal is `.` or `,`, and --delimiter is one ASCII character")
    if criteo:
        names = names or "label,I{1..13},C{1..26}"
        delimiter = "\t"
        hexadecimal = ["C*"]
    return Dialect(
        _columns(names) if names else (),
        delimiter,
        not unquoted,
        decimal,
        date_format,
        tuple(hexadecimal or ()),
        keep_empty_rows=keep_empty_rows,
    )


def prepare_rejects(path: Path, contract: Contract, others: Iterable[str]) -> None:
    """Finds out before the work, rather than after it, whether rows can be set aside there."""
    cohesion = contract.cohesion
    if cohesion.indivisible or (cohesion.reach and not cohesion.grouped_by):
        cause = "this pipeline's rows affect each other, so leaving one out would change the others' results"
        raise SpecError(cause, "Mend the bad rows instead.", where="--rejects")
    if any(Path(name).resolve() == path.resolve() for name in others):
        raise SpecError("this would replace the input or the output", "Choose another name.", where="--rejects")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a").close()


def _columns(names: str) -> tuple[str, ...]:
    from gen_ensemble.sections import expand

    try:
        return tuple(expand([name.strip() for name in names.split(",")]))
    except ValueError as error:
        raise SpecError(str(error), where="--names") from error


@contextlib.contextmanager
def progress(shown: bool = True) -> Iterator[Callable[[int], None]]:
    if terminal.settings.quiet or not shown or not sys.stderr.isatty():
        yield lambda rows: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    text = "{task.completed:,.0f} rows, {task.fields[rate]:,.0f} rows/s"
    with Progress(BarColumn(), text, TimeElapsedColumn(), console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None, rate=0)

        def advance(rows: int) -> None:
            bar.update(task, advance=rows, rate=(bar.tasks[0].completed + rows) / (bar.tasks[0].elapsed or 1))

        yield advance


def with_live_columns(
    manifest: Manifest, source: str, dialect: Dialect, url: str | None, also_read: Collection[str | None] = ()
) -> Manifest:
    """Returns the manifest under which the input brings those of the live tables' columns that it has.

    It notes which of the input's columns a table overrides, but for those that the command will `also_read`.
    """
    from gen_ensemble.data.inference import input_types
    from gen_ensemble.runtime.live import with_given
    from gen_ensemble.runtime.packaged import ignored_column_notes

    if not (manifest.contract.live or manifest.contract.packaged):
        return manifest
    live = [field for table in manifest.contract.live for field in table.fields]
    present = list(input_types(source, [field.name for field in (*manifest.contract.inputs, *live)], dialect))
    contract, notes = with_given(manifest.contract, present, bool(url))
    notes += ignored_column_notes(contract, (name for name in present if name not in also_read))
    for note in notes:
        terminal.note(note)
    return replace(manifest, contract=contract)
