"""Writes the pieces of a model's inputs as the spec's `model.inputs` and `encoders`."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Problems, SpecError, suggest
from gen_ensemble.ir.expressions.tree import Call, Constant, Reference
from gen_ensemble.tools.export.features import EncodedColumn, EncodedColumns, unused_name
from gen_ensemble.tools.export.given_encoders import GivenVocabulary
from gen_ensemble.tools.export.matching import SHAPE_PARTS, Reading
from gen_ensemble.tools.export.pieces import ColumnRun

_VOCABULARIES = "vocabularies"
_TRUNCATIONS = ("keep_last", "keep_first", "refuse", "never")


class Encoders:
    """The spec's `encoders`, which grow as the model's inputs ask for columns."""

    def __init__(self, folder: Path, raw_names: Collection[str], takes_negative_codes: bool = False) -> None:
        """Trees and linear models take a code as a number, where a neural model takes it as a row of a table."""
        self._takes_negative_codes = takes_negative_codes
        self.section: dict[str, Any] = {}
        self._folder = folder
        self._raw_names = set(raw_names)
        self._names: dict[tuple[EncodedColumn, int], str] = {}
        self._written: list[tuple[GivenVocabulary, int, str]] = []

    def column(self, feature: EncodedColumn, shift: int) -> str:
        """Returns the name of a column that holds the feature with this added to it."""
        if (feature, shift) not in self._names:
            is_first = all(feature is not other for other, _ in self._names)
            is_own = is_first and not feature.is_derived
            name = feature.name if is_own else self._new_name(feature.name)
            self._names[feature, shift] = name
            if isinstance(feature.encoding, GivenVocabulary):
                self.add_vocabulary(name, feature.name, feature.encoding, shift)
            elif feature.encoding is None and feature.cells.kind == "O" and feature.cells.null.any():
                # A null text matches only an empty one in an input, so the rows have shown that training fills it so.
                self.section[name] = str(Call("fillna", (Reference(feature.name), Constant(""))))
            elif feature.encoding or shift or not is_own:
                self.section[name] = _shifted(feature, shift)
        return self._names[feature, shift]

    def derived(self, name: str, expression: str) -> str:
        name = self._new_name(name)
        self.section[name] = expression
        return name

    def _new_name(self, name: str) -> str:
        return unused_name(name, self._raw_names | set(self.section))

    def add_vocabulary(self, name: str, column: str, vocabulary: GivenVocabulary, shift: int) -> None:
        alike = [other for known, moved, other in self._written if (known, moved) == (vocabulary, shift)]
        if alike and name == column:
            self.section[name] = {"same_as": alike[0]}
            return
        values = sorted(vocabulary.codes, key=vocabulary.codes.__getitem__)
        codes = [vocabulary.codes[value] + shift for value in values]
        is_run = codes == list(range(codes[0], codes[0] + len(codes)))
        if not is_run and None in vocabulary.codes:
            cause = "it has a code for nulls, which can be saved only if its codes have no gaps"
            raise SpecError(cause, "Fill the nulls with a value of their own.", where=f"encoders[{column!r}]")
        path = self._folder / _VOCABULARIES / f"{self._file_name(name)}.json"
        path.parent.mkdir(exist_ok=True)
        content = values if is_run else dict(zip(values, codes, strict=True))
        path.write_text(json.dumps(content, ensure_ascii=False) + "\n", encoding="utf-8")
        keys: dict[str, Any] = {"vocabulary": path.relative_to(self._folder).as_posix()}
        if is_run and codes[0]:
            keys["first"] = codes[0]
        # A negative code would index a table from its end. One that is shifted past 0 may be another column's id.
        unknown = vocabulary.unknown
        if unknown is not None and (
            self._takes_negative_codes or unknown + shift == 0 or min(unknown, unknown + shift) >= 0
        ):
            keys["unknown"] = unknown + shift
        self.section[name] = keys if name == column else {**keys, "column": column}
        self._written.append((vocabulary, shift, name))

    def _file_name(self, name: str) -> str:
        taken = [path.stem for path in (self._folder / _VOCABULARIES).glob("*")]
        return unused_name(re.sub(r"[^a-z0-9]+", "_", name.lower())[:100], taken)


def _shifted(feature: EncodedColumn, shift: int) -> str:
    expression = str(feature.encoding or Reference(feature.name))
    if not shift:
        return expression
    # The sum of a narrow integer would wrap around.
    return f"int64({expression}) {'+' if shift > 0 else '-'} {abs(shift)}"


class Wiring:
    """Decides what spans several inputs: how each list is cut, and which list a length or a mask describes."""

    def __init__(self, readings: Mapping[str, Reading], encoders: Encoders, truncate: str | Mapping[str, str] | None):
        self._readings = readings
        self._encoders = encoders
        self._truncate = truncate
        pieces = (piece for reading in readings.values() for piece in reading)
        self._lists = [piece for piece in pieces if piece.feature.is_list and piece.part not in SHAPE_PARTS]

    def inputs(self) -> dict[str, dict[str, Any]]:
        problems = Problems()
        inputs = {}
        for name, reading in self._readings.items():
            with problems.gather():
                entries = [self._entry(piece) for piece in reading]
                plain = [entry["column"] if len(entry) == 1 else entry for entry in entries]
                inputs[name] = entries[0] if len(entries) == 1 else {"stack": plain}
        problems.raise_any()
        return inputs

    def _entry(self, piece: ColumnRun) -> dict[str, Any]:
        if piece.part in SHAPE_PARTS:
            return self._description(piece)
        entry = {"column": self._encoders.column(piece.feature, piece.shift)}
        if piece.part:
            return {**entry, "part": piece.part}
        return entry | self._layout(piece) if piece.feature.is_list else entry

    def _layout(self, piece: ColumnRun) -> dict[str, Any]:
        name = piece.feature.name
        stated = self._truncate.get(name) if isinstance(self._truncate, Mapping) else self._truncate
        if stated not in (None, *_TRUNCATIONS):
            raise SpecError(f"{stated!r} is not a valid choice", suggest(stated, _TRUNCATIONS), where="truncate")
        if piece.side is None and piece.truncate is None:
            return {"length": piece.width}
        if piece.side is None:
            cause = f"no list of {name} is shorter than {piece.width}, so the rows do not show how it is padded"
            raise SpecError(cause, "Add a row with a shorter one.", where="rows")
        if piece.truncate and stated not in (None, piece.truncate):
            cause = f"the rows show that {name} is cut as by {piece.truncate!r}, and not {stated!r}"
            raise SpecError(
                cause, "Leave this out, or give a dict with an entry for each other list.", where="truncate"
            )
        truncate = piece.truncate or stated
        if truncate is None:
            raise SpecError(
                f"no list of {name} is longer than {piece.width}, so the rows do not show how a longer one is cut",
                'Add a row with a longer one, or pass `truncate="keep_last"`, `"keep_first"` or `"refuse"`.\n'
                'Pass `"never"` if training pads each batch to its longest list.',
                where="rows",
            )
        layout: dict[str, Any] = {"pad": piece.width, "side": piece.side}
        if truncate == "never":
            if piece.width != piece.feature.lengths.max():
                cause = f"the rows show that {name} is padded to {piece.width}, and not to the longest list"
                raise SpecError(cause, "Say how a longer list is cut, or pass 'refuse'.", where="truncate")
            del layout["pad"]
        if piece.pad_value:
            layout["pad_value"] = piece.pad_value
        return {**layout, "truncate": truncate} if truncate.startswith("keep") else layout

    def _description(self, piece: ColumnRun) -> dict[str, Any]:
        """Returns the entry of a list's lengths, offsets or mask, which follows the input that holds its elements."""
        lengths = piece.feature.lengths
        described = [fed for fed in self._lists if np.array_equal(fed.feature.lengths, lengths) and _fits(piece, fed)]
        if not described:
            return self._lone_description(piece)
        first = next((fed for fed in described if fed.feature is piece.feature), described[0])
        if len({fed.width for fed in described}) > 1 and piece.part == "lengths" and not piece.is_named:
            cause = f"the rows do not settle which width the length of {first.feature.name} is limited to"
            raise SpecError(cause, "Add a row whose lists are longer than the model takes.", where="rows")
        if piece.part in ("mask", "padding", "lengths") and _may_mask_unknown_values(first):
            what = "length" if piece.part == "lengths" else "mask"
            raise SpecError(
                f"an unknown value in {first.feature.name} gets the code of the padding, "
                f"and the rows do not show whether the {what} counts it as padding too",
                f"If the {what} is that of the raw list, add a row with an unknown value in a short list.\n"
                "If it is made from the codes, as in `ids != 0`, compute it in the model and leave it out of `inputs`.",
                where="rows",
            )
        names = dict.fromkeys(self._encoders.column(fed.feature, fed.shift) for fed in (first, *described))
        name, *others = names
        entry: dict[str, Any] = {"column": name, "part": piece.part}
        if not first.part and sum(fed.feature is first.feature for fed in self._lists) > 1:
            entry |= self._layout(first)
        return {**entry, "as_long_as": others} if others and not piece.is_named else entry

    def _lone_description(self, piece: ColumnRun) -> dict[str, Any]:
        """Returns the entry of a length or a mask that is not that of the elements as the model gets them."""
        name = piece.feature.name
        if piece.part != "lengths":
            cause = f"an input is {piece}, but none holds those elements in that layout"
            raise SpecError(cause, "Give the model both, or leave this one out.", where="inputs")
        length = f"len({Reference(name) if not isinstance(piece.feature.encoding, str) else piece.feature.encoding})"
        expression = f"minimum({length}, {piece.longest})" if piece.longest else length
        return {"column": self._encoders.derived(f"{name}_length", expression)}


def _fits(description: ColumnRun, fed: ColumnRun) -> bool:
    """Returns whether these lengths, offsets or mask are those of a list in the layout in which it is fed."""
    if description.part == "lengths":
        return description.longest == (fed.width if fed.truncate else None)
    if description.part in ("mask", "padding"):
        return (description.width, description.side) == (fed.width, fed.side)
    return fed.part == "values"


def _may_mask_unknown_values(fed: ColumnRun) -> bool:
    """Returns whether unknown values look like padding in this list, and no row has one to show how it counts."""
    vocabulary = fed.feature.encoding
    if not isinstance(vocabulary, GivenVocabulary) or vocabulary.unknown is None:
        return False
    lengths = fed.feature.lengths
    # A list that is cut may lose its unknown value, so only those that are fed whole count.
    whole_lists = fed.feature.cells.values[np.repeat(lengths <= fed.width, lengths)]
    return vocabulary.unknown + fed.shift == fed.pad_value and vocabulary.unknown not in whole_lists


def add_item_vocabularies(
    encoders: Encoders, features: EncodedColumns, readings: Mapping[str, Reading], outputs: Mapping[str, Array]
) -> None:
    """Adds the vocabularies of columns that the model does not read, with which `top_k` can name what it scores.

    No row shows what training added to their codes, so each is added only if something else does.
    """
    fed = [piece for reading in readings.values() for piece in reading if piece.part not in SHAPE_PARTS]
    coded = [
        (piece.feature.encoding, piece.shift) for piece in fed if isinstance(piece.feature.encoding, GivenVocabulary)
    ]
    widths = {values.shape[-1] for values in outputs.values() if values.ndim > 1}
    unread = {
        column.name: column.encoding for column in features.single if isinstance(column.encoding, GivenVocabulary)
    }
    for name, vocabulary in (unread | features.absent).items():
        if name in encoders.section or not vocabulary.codes:
            continue
        shared = {shift: known for known, shift in coded if known.codes == vocabulary.codes}
        size = max(vocabulary.codes.values()) + 1
        leaves_room_for_padding = 0 not in vocabulary.codes.values() and not any(shift for _, shift in coded)
        # A model whose inputs leave room for padding may still give just one score for each code.
        has_room_for_shift = size not in widths or any(size + shift in widths for shift in shared)
        if len(shared) == 1 and has_room_for_shift:
            shift, known = shared.popitem()
            encoders.add_vocabulary(name, name, known, shift)
        elif size in widths or leaves_room_for_padding:
            unknown = None if vocabulary.unknown_needs_proof else vocabulary.unknown
            encoders.add_vocabulary(name, name, GivenVocabulary(vocabulary.codes, unknown), 0)
        elif size + 1 in widths:
            raise SpecError(
                f"it has {size:,} codes and the model gives {size + 1:,} scores, and no input shows which is whose",
                'If training added 1 to its codes, give `["<pad>", *values]`. If the scores are not of its values,\n'
                "leave it out.",
                where=f"encoders[{name!r}]",
            )
