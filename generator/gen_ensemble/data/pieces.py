"""Opens one file of any format, and gives its cells a piece at a time, before they have a type."""

from __future__ import annotations

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from gen_ensemble.data import delimited, formats
from gen_ensemble.data.cells import Dialect
from gen_ensemble.data.columns import Field
from gen_ensemble.data.conventions import Conventions
from gen_ensemble.data.files import fetched
from gen_ensemble.data.formats import Columns, Complain, fold
from gen_ensemble.errors import Error


@dataclass(frozen=True)
class Piece:
    # The file's format: parquet, json or text.
    kind: str
    columns: Columns
    conventions: Conventions
    # The columns that only label the rows: a pandas index, or the folder names of a partitioned table.
    labels: Collection[str]


@dataclass(frozen=True)
class DataFile:
    name: str
    dialect: Dialect
    decoder: Executor
    # The columns that its folders' names give, such as `day=1`.
    partitions: Mapping[str, str | None] = field(default_factory=dict)
    # Names that the header of a text file probably has.
    hints: Collection[str] = ()

    def pieces(
        self, fields: Sequence[Field] | None, complain: Complain, note: Callable[[str], None] | None = None
    ) -> Iterator[Piece]:
        """Without `fields`, every column is read."""
        with fetched(self.name) as path:
            with self._explained():
                kind = formats.kind_of(path)
                layout = self._layout(path, fields) if kind == "text" else None
                index = formats.index_columns(path) if kind == "parquet" else []

            def stored(
                fields: Sequence[Field] | None,
                complain: Complain = ignore_row,
                note: Callable[[str], None] | None = None,
            ) -> Iterator[Columns]:
                with self._explained():
                    if layout:
                        yield from delimited.read_text(path, fields, layout, complain, note)
                    elif kind == "json":
                        yield from formats.read_json(path, fields, complain)
                    else:
                        yield from formats.read_parquet(path, fields, self.decoder)

            from_folders = self._folder_columns(fields, stored)
            own = [field for field in fields or () if field.name not in from_folders] or None

            def whole(complain: Complain = ignore_row, note: Callable[[str], None] | None = None) -> Iterator[Columns]:
                for columns in stored(own, complain, note):
                    rows = len(next(iter(columns.values()), ()))
                    yield columns | {name: pa.repeat(cell, rows) for name, cell in from_folders.items()}

            conventions = Conventions(
                self.dialect, fields or (), layout.delimiter if layout else None, whole, from_folders
            )
            for columns in whole(complain, note):
                yield Piece(kind, columns, conventions, [*index, *from_folders])

    def _layout(self, path: Path, fields: Sequence[Field] | None) -> delimited.Layout:
        partitions = set(map(fold, self.partitions))
        needed = [field.name for field in fields or () if fold(field.name) not in partitions]
        return delimited.find_layout(path, needed, self.dialect, self.hints)

    def _folder_columns(
        self, fields: Sequence[Field] | None, stored: Callable[[None], Iterator[Columns]]
    ) -> dict[str, pa.Scalar]:
        """Returns the cell of each wanted partition. A column that the file has itself is taken from the file."""
        cells = {fold(name): pa.scalar(cell, pa.string()) for name, cell in self.partitions.items()}
        wanted = (
            list(self.partitions) if fields is None else [field.name for field in fields if fold(field.name) in cells]
        )
        if not wanted:
            return {}
        in_file = set(map(fold, next(stored(None), {})))
        return {name: cells[fold(name)] for name in wanted if fold(name) not in in_file}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error.of(replace(problem, where=problem.where or self.name) for problem in error.problems) from error
        except UnicodeDecodeError as error:
            raise Error("this is not UTF-8 text", "Save it as UTF-8.", where=self.name) from error
        except (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            remedy = "Check that it is whole, and that text is UTF-8."
            if "LogicalType" in str(error):
                remedy = (
                    f"PyArrow {pa.__version__} lacks one of its types, such as float16. Upgrade it, or save float32."
                )
            raise Error(f"cannot read it: {error}", remedy, where=self.name) from error


def ignore_row(row: int, cause: str) -> None:
    """Passes over bad rows, which another reading of the same file reports."""
