"""Follows a column's codes through the operators after Categorify, such as a function that subtracts 2.

The saved workflow does not tell: NVTabular keeps Categorify's cardinality on a column whatever is then done to it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gen_ensemble.codegen.codes import final_values
from gen_ensemble.codegen.column import Codes, Column, Encoding
from gen_ensemble.data.columns import INT64
from gen_ensemble.errors import Key, SpecError, listing
from gen_ensemble.frontends.nvtabular.saved import Node

_ENCODERS = ("Categorify", "HashBucket", "HashedCross")


def with_codes(node: Node, name: str, output: Column, inputs: Mapping[str, Column]) -> Column:
    """Return an operator's output with a record of the codes that it is made from.

    `inputs` are the columns that the operator has read.
    """
    if node.operator in _ENCODERS:
        cardinality = node.outputs[name].properties.get("embedding_sizes", {}).get("cardinality")
        count = output.encoding.first + len(output.encoding.keys) if output.encoding else cardinality
        return replace(output, codes=Codes(int(count), output.encoding) if count else None)
    # An operator of the user's own may rename the column that it changes.
    renamed = [input_name for input_name in inputs if input_name in name] if "." in node.operator else []
    source = inputs.get(name) or inputs.get(max(renamed, key=len, default=""))
    if output.codes or source is None or source.codes is None or output.dtype.kind not in "iuf":
        return output
    changes = (*source.codes.changes, (source.values, output.values))
    return replace(output, codes=replace(source.codes, changes=changes))


def made_from(encoding: Encoding, columns: Mapping[str, Column]) -> dict[str, Codes]:
    """Return the codes of the columns that are made from this vocabulary."""
    return {
        name: column.codes
        for name, column in columns.items()
        if column.codes and column.codes.encoding and _same_vocabulary(column.codes.encoding, encoding)
    }


def as_model_sees(encoding: Encoding, carriers: Mapping[str, Codes], key: Key) -> Encoding:
    """Return the encoding with the shift that its codes have in `carriers`, which `made_from` found."""
    shifts = {name: _shift(encoding, codes) for name, codes in carriers.items()}
    distinct_shifts = {shift for shift in shifts.values() if shift is not None}
    if shifts and not distinct_shifts:
        raise SpecError(
            f"the workflow changes the codes of {encoding.source} after Categorify, in {listing(shifts)}, "
            "so the model's positions cannot be turned back into items",
            "Only adding or subtracting a constant can be followed, and not with `engine: nvtabular`.\n"
            "Make the change inside the model, and have it score Categorify's own codes.",
            key=key,
        )
    if len(distinct_shifts) > 1:
        description = listing(f"{name} by {shift}" for name, shift in shifts.items() if shift is not None)
        cause = f"the workflow shifts the codes of {encoding.source} in several ways, and any could be the model's"
        raise SpecError(cause, f"It shifts {description}. Shift them alike, or inside the model.", key=key)
    shift = distinct_shifts.pop() if distinct_shifts else 0
    output_names = [name for name in shifts if shifts[name] is not None and carriers[name].source == encoding.source]
    encoding = replace(encoding, outputs=tuple(output_names))
    if shift == 0:
        return encoding
    return replace(
        encoding,
        first=encoding.first + shift,
        encode=lambda column: encoding.encode(column) + shift,
        filler=None if encoding.filler is None else encoding.filler + shift,
    )


def _same_vocabulary(left: Encoding, right: Encoding) -> bool:
    return left.first == right.first and np.array_equal(left.keys, right.keys)


def _shift(encoding: Encoding, codes: Codes) -> int | None:
    """Return the constant that was added to every key's code, if there is one and it leaves none negative."""
    if not codes.changes or not len(encoding.keys):
        return 0
    values = final_values(codes)
    if values is None:
        return None
    first_code = int(values[encoding.first])
    is_shift = np.array_equal(values[encoding.first :], np.arange(len(encoding.keys), dtype=INT64) + first_code)
    return first_code - encoding.first if is_shift and first_code >= 0 else None
