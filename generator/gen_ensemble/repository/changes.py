"""How one contract differs from another, for a client that was written for the first and sends tensors to Triton."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gen_ensemble.data.columns import Field, default_marker, is_nan
from gen_ensemble.data.contract import ROW_INDEX, BatchingConstraints, Contract, Output
from gen_ensemble.errors import listing


class _Change(NamedTuple):
    breaks: bool
    sentence: str


def breaking_changes(old: Contract, new: Contract) -> list[str]:
    """Returns what would get such a client refused, or have it misread an answer."""
    return [change.sentence for change in _changes(old, new) if change.breaks]


def harmless_changes(old: Contract, new: Contract) -> list[str]:
    return [change.sentence for change in _changes(old, new) if not change.breaks]


def _changes(old: Contract, new: Contract) -> Iterator[_Change]:
    yield from _inputs(old, new)
    yield from _limit("A request", "rows", old.max_rows, new.max_rows)
    yield from _limit("A text", "characters", old.max_text_length, new.max_text_length)
    yield from _limit("A list", "elements", old.max_list_length, new.max_list_length)
    yield from _batching(old.cohesion, new.cohesion, min(old.max_rows, new.max_rows))
    yield from _outputs(old, new)
    yield from _ranking(old, new)
    before, after = ({table.name for table in contract.live} for contract in (old, new))
    for name in sorted(before ^ after):
        yield _Change(False, f"The table {name} is {'now' if name in after else 'no longer'} read from a store.")


def _limit(subject: str, unit: str, old: int | None, new: int | None) -> Iterator[_Change]:
    if old and new and old != new:
        yield _Change(new < old, f"{subject} holds at most {new:,} {unit}, where it held {old:,}.")


def _inputs(old: Contract, new: Contract) -> Iterator[_Change]:
    before, after = ({field.name: field for field in contract.inputs} for contract in (old, new))
    for name in before | after:
        if name not in before:
            yield _Change(True, f"The input {name} is new, and a request without it is refused.")
        elif name not in after:
            yield _Change(True, f"The input {name} is gone, and Triton refuses a request that has it.")
        else:
            was = before[name]
            now = after[name]
            # Nobody sends the default marker as a value.
            gained = was.null is None and _same(now.null, default_marker(now.dtype))
            yield from _column(f"The input {name}", was, now, marker_breaks=not gained)
            if was.length != now.length and was.is_list and now.is_list:
                sentence = f"The input {name} has {_length(now)} in a row, where it had {_length(was)}."
                yield _Change(now.length is not None, sentence)
            if was.separator != now.separator and was.is_list and now.is_list:
                # Tensors are not affected, but rows that are written with the old separator would be misread.
                sentence = f"The input {name} has {_separator(now)}, where it had {_separator(was)}."
                yield _Change(was.separator is not None, sentence)
            if was.default != now.default:
                # Tensors are not affected here either, but rows that leave the column out would be refused.
                sentence = f"The input {name} has {_default(now)}, where it had {_default(was)}."
                yield _Change(now.default is None, sentence)


def _outputs(old: Contract, new: Contract) -> Iterator[_Change]:
    before = _sent_back(old)
    after = _sent_back(new)
    for name in before | after:
        if name not in after:
            yield _Change(True, f"The output {name} is gone.")
        elif name == ROW_INDEX and name not in before and not (old.top_k or old.cohesion.grouped_by):
            yield _Change(True, f"The output {name} is new: results no longer match the request's rows one for one.")
        elif name not in before:
            yield _Change(False, f"The output {name} is new.")
        else:
            was = before[name]
            now = after[name]
            yield from _column(f"The output {name}", was, now, marker_breaks=now.null is not None)
            if was.length != now.length and was.is_list and now.is_list:
                sentence = f"The output {name} has {_length(now)} in a row, where it had {_length(was)}."
                yield _Change(was.length is not None, sentence)


def _sent_back(contract: Contract) -> dict[str, Output]:
    contenders = contract.merge.contenders if contract.merge else ()
    return {output.name + output.suffix: output for output in (*contract.outputs, *contenders)}


def _column(subject: str, old: Field, new: Field, marker_breaks: bool) -> Iterator[_Change]:
    if old.type != new.type:
        yield _Change(True, f"{subject} is {new.type}, where it was {old.type}.")
    elif not _same(old.null, new.null):
        yield _Change(marker_breaks, f"{subject} has {_marker(new)}, where it had {_marker(old)}.")
    if _form(old) != _form(new):
        yield _Change(True, f"{subject} is {_form(new)}, where it was {_form(old)}.")


def _same(first: object, second: object) -> bool:
    return first == second or (is_nan(first) and is_nan(second))


def _marker(field: Field) -> str:
    return "no null marker" if field.null is None else f"the null marker {field.null!r}"


def _separator(field: Field) -> str:
    return "no separator" if field.separator is None else f"the separator {field.separator!r}"


def _default(field: Field) -> str:
    return "no default" if field.default is None else f"the default {field.default}"


def _length(field: Field) -> str:
    return "any number of values" if field.length is None else f"{field.length:,} values"


def _form(field: Field) -> str:
    if isinstance(field, Output) and field.ranked:
        return "a ranking of lists" if field.is_list else "a ranking"
    if field.is_list:
        return "a list"
    if isinstance(field, Output) and not field.scalar and field.shape is None:
        return "a tensor with several values in a row"
    return f"a tensor of shape {list(field.shape or (-1, 1))}"


def _batching(old: BatchingConstraints, new: BatchingConstraints, max_rows: int) -> Iterator[_Change]:
    if set(old.grouped_by) != set(new.grouped_by):
        was, now = (f"each {listing(batching.grouped_by) or 'row'}" for batching in (old, new))
        yield _Change(True, f"There is a result for {now}, where there was one for {was}.")
    if old.reach != new.reach:
        sentence = f"A row reads rows up to {new.reach:,} away, where it read up to {old.reach:,} away."
        yield _Change(new.reach > old.reach, sentence)
    if old.reach and new.reach and set(old.partitioned_by) != set(new.partitioned_by):
        was, now = (listing(batching.partitioned_by) or "nothing" for batching in (old, new))
        sentence = f"A row reads neighbours that agree with it in {now}, where they agreed in {was}."
        yield _Change(not set(old.partitioned_by) <= set(new.partitioned_by), sentence)
    for name in sorted(set(old.shared) ^ set(new.shared)):
        need = "must now" if name in new.shared else "need no longer"
        yield _Change(name in new.shared, f"All the rows of a request {need} have the same {name}.")
    if old.indivisible != new.indivisible:
        ending = "now affect each other, so they cannot" if new.indivisible else "can now"
        yield _Change(new.indivisible, f"Rows {ending} be split into requests.")
    before, after = (min(batching.max_results or max_rows, max_rows) for batching in (old, new))
    if before != after:
        yield _Change(after < before, f"A request gives at most {after:,} results, where it gave {before:,}.")


def _ranking(old: Contract, new: Contract) -> Iterator[_Change]:
    if old.top_k != new.top_k:
        was, now = (f"the best of the {contract.top_k}" if contract.top_k else "not ranked" for contract in (old, new))
        # Either way, a row is answered with items that the client did not send.
        yield _Change({old.top_k, new.top_k} != {"catalog", "candidates"}, f"Results are {now}, where they were {was}.")
    if old.top_k and new.top_k:
        if old.k != new.k:
            yield _Change(True, f"A ranking holds {new.k:,} items, where it held {old.k:,}.")
        if old.item != new.item:
            was, now = (contract.item or "no column" for contract in (old, new))
            yield _Change(True, f"Items are named by {now}, where they were named by {was}.")
    if old.merge and new.merge:
        if old.ranked_within != new.ranked_within:
            was, now = (f"within each {contract.ranked_within or 'request'}" for contract in (old, new))
            yield _Change(True, f"Rows are ranked {now}, where they were ranked {was}.")
        if old.merge.caps != new.merge.caps:
            yield _Change(False, f"`max_per` is {new.merge.caps or 'unset'}, where it was {old.merge.caps or 'unset'}.")
    if old.cohesion.grouped_by and new.cohesion.grouped_by and old.ordered_by != new.ordered_by:
        was, now = (
            "a computed column"
            if contract.ordered_by is None
            else listing(contract.ordered_by) or "their place in the request"
            for contract in (old, new)
        )
        yield _Change(False, f"A group's rows are put in order by {now}, where they were by {was}.")
