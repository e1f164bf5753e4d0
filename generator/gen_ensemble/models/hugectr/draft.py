"""Drafts the spec's keys for a HugeCTR dump, as far as `init` can tell them."""

from __future__ import annotations

import re

from gen_ensemble.models.framework import Drafting, quoted
from gen_ensemble.models.hugectr.dump import find_dump


def draft_keys(drafting: Drafting) -> list[str]:
    dump = find_dump(drafting.path, None)
    network = dump.network
    dense = list(drafting.continuous)
    sparse = list(drafting.categorical)
    lines = ["runtime: onnx  # runs anywhere; native needs a GPU and the Merlin image"]
    for key, names, count in (("dense", dense, network.dense_width), ("sparse", sparse, network.slots)):
        names = names if drafting.has_workflow else [f"{key}_{number}" for number in range(1, count + 1)]
        if len(names) == count:
            lines.append(
                f"{key}: {quoted(_ranges(names))}  # CHECK: this must be the order of the training files' columns"
            )
        elif count:
            lines.append(f"# {key}: []  # TODO: {count} columns, in training order")
    if network.slots == 1 or all(table.embedding.slot_sizes and table.slot_ids is not None for table in dump.tables):
        return lines
    if sizes := " ".join(drafting.slot_sizes().split()):
        chosen = sizes if sizes.isalpha() else [int(digits) for digits in re.findall("[0-9]+", sizes)]
        return [*lines, f"slot_size_array: {chosen}"]
    return [
        *lines,
        "# TODO: the dump does not record this, and a wrong guess gives plausible, wrong scores. Give the list that",
        "# DataReaderParams got in training, `workflow` if that was the workflow's cardinalities, or `none`.",
        "# slot_size_array: workflow",
    ]


def _ranges(names: list[str]) -> list[str]:
    """Shorten consecutively numbered names, such as I1, I2 and I3, to a range such as I{1..3}."""
    match = re.fullmatch(r"(.*?)([1-9]\d*|0)", names[0]) if len(names) > 2 else None
    if not match:
        return names
    prefix = match[1]
    numbers = range(int(match[2]), int(match[2]) + len(names))
    if names != [f"{prefix}{number}" for number in numbers]:
        return names
    return [f"{prefix}{{{numbers[0]}..{numbers[-1]}}}"]
