"""Settles what `1,234` and `01/02/2024` mean, from all the cells of the same column in the same file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.cells import Dialect
from gen_ensemble.data.columns import Field
from gen_ensemble.data.formats import Columns
from gen_ensemble.errors import Error


class Ambiguous(Error):
    def __init__(self, cause: str, remedy: str, row: int) -> None:
        super().__init__(cause, remedy)
        # In the piece.
        self.row = row


@dataclass(frozen=True)
class _Question:
    # The attribute of Dialect that holds the answer.
    setting: str
    # For each answer, the cells that allow no other.
    proofs: dict[object, str]
    doubt: str
    remedy: str
    remedy_without_flags: str


def _decimal_mark(mark: str, other: str) -> str:
    grouped = rf"\d{{1,3}}(\{other}\d{{3}})+(\{other}\d{{3}}|\{mark}\d*)"
    return rf"^\s*[+-]?({grouped}|\d*\{mark}(\d{{1,2}}|\d{{4,}}|\d+[eE].*)|(0?|\d{{4,}})\{mark}\d+)\s*$"


_PAST_TWELVE = r"(1[3-9]|2\d|3[01])"
_DECIMAL = _Question(
    "decimal",
    {".": _decimal_mark(".", ","), ",": _decimal_mark(",", ".")},
    "a point or a comma could mark decimals or thousands",
    "Say which marks decimals, with --decimal . or --decimal ,",
    "Write numbers as 1234.5, or save the file as Parquet. If the column is text, say so under `inputs`, with a "
    "`dtype` of string or a `separator`.",
)
_ORDER = _Question(
    "day_first",
    {True: rf"^\s*{_PAST_TWELVE}[/-]\d\d?[/-]\d{{4}}", False: rf"^\s*\d\d?[/-]{_PAST_TWELVE}[/-]\d{{4}}"},
    "the day and the month could be either way round",
    "Give --date-format, such as '%d/%m/%Y %H:%M'.",
    "Write dates as 2024-03-15, or save the file as Parquet. If the column is text, give it a `dtype` of string "
    "under `inputs`.",
)


def texts(cells: object) -> pa.Array | None:
    """Returns the cells, if they are text. Of JSON's, those that are not become null."""
    if isinstance(cells, list):
        return pa.array(
            [cell.encode(errors="replace") if isinstance(cell, str) else None for cell in cells], pa.string()
        )
    assert isinstance(cells, pa.Array)
    return cells if cells.type in (pa.string(), pa.large_string()) else None


def _first(cells: pa.Array, pattern: str) -> int:
    return int(pc.index(pc.match_substring_regex(cells, pattern), True).as_py())


def _first_doubtful_date(cells: pa.Array) -> int:
    found = pc.extract_regex(cells, r"^\s*0?(?P<one>[1-9]|1[0-2])[/-]0?(?P<other>[1-9]|1[0-2])[/-]\d{4}")
    return int(pc.index(pc.not_equal(*found.flatten()), True).as_py())


def _first_doubtful_number(cells: pa.Array) -> int:
    comma = _first(cells, r"^\s*[+-]?[\d.]*,[\d.,]+([eE][+-]?\d+)?\s*$")
    if comma >= 0 or _first(cells, _DECIMAL.proofs["."]) >= 0:
        return comma
    return _first(cells, r"^\s*[+-]?[1-9]\d{0,2}(\.\d{3})+\s*$")


class Conventions:
    """The file is read a second time only if some cell is in doubt."""

    def __init__(
        self,
        dialect: Dialect,
        fields: Sequence[Field],
        delimiter: str | None,
        reread: Callable[[], Iterator[Columns]],
        partitions: Collection[str] = (),
    ) -> None:
        self.delimiter = delimiter
        self._dialect = dialect
        self._reread = reread
        self._partitions = partitions
        self._questions: dict[str, _Question] = {}
        for field in fields:
            if (
                field.is_list
                or field.inner != (1,)
                or field.type in ("string", "bool")
                or dialect.is_hexadecimal(field.name)
            ):
                continue
            if field.type == "timestamp" and not dialect.date_format:
                self._questions[field.name] = _ORDER
            elif field.type != "timestamp" and delimiter and not dialect.decimal:
                self._questions[field.name] = _DECIMAL

    def is_text(self, name: str) -> bool:
        """Tells whether the column's cells are text only because the format has nothing else."""
        return bool(self.delimiter) or name in self._partitions

    def dialect(self, name: str, piece: Columns) -> Dialect:
        """Returns how to read this column of this piece."""
        question = self._questions.get(name)
        if question is None or (cells := texts(piece[name])) is None:
            return self._dialect
        row = (_first_doubtful_date if question is _ORDER else _first_doubtful_number)(cells)
        if row < 0:
            return self._dialect
        answers = self._survey[0][name]
        commas = self._survey[1]
        if len(answers) == 1:
            return replace(self._dialect, **{question.setting: next(iter(answers))})  # type: ignore[arg-type]
        # Semicolons suggest a decimal comma, as does one in another column, and there 1.000 is a thousand.
        european = self.delimiter == ";" or any("," in others for others in self._survey[0].values())
        if question is _DECIMAL and not answers and name not in commas and not european:
            return self._dialect
        both = f", since it holds both {' and '.join(map(repr, answers.values()))}" if answers else ""
        cause = f"in the column {name}, {question.doubt}{both or f' (found {cells[row].as_py()[:60]!r})'}"
        raise Ambiguous(cause, self._dialect.advice(question.remedy, question.remedy_without_flags), row)

    @functools.cached_property
    def _survey(self) -> tuple[dict[str, dict[object, str]], set[str]]:
        """Returns each column's proven answers, with a cell that proves each; and the columns that hold a comma."""
        proven: dict[str, dict[object, str]] = {name: {} for name in self._questions}
        commas = set()
        for piece in self._reread():
            for name, question in self._questions.items():
                if (cells := texts(piece[name])) is None:
                    continue
                for answer, proof in question.proofs.items():
                    if answer not in proven[name] and (row := _first(cells, proof)) >= 0:
                        proven[name][answer] = cells[row].as_py()[:60]
                if _first(cells, r"\d,\d{3}") >= 0:
                    commas.add(name)
        return proven, commas
