"""The error for the user's functions that have no translation."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.frontends.nvtabular.saved import Node
from gen_ensemble.frontends.nvtabular.user_code import describe


@dataclass(frozen=True)
class Untranslated:
    label: str
    # Continues "it ...".
    cause: str
    # The file, the function and the line.
    place: tuple[str, str, int] | None

    def __str__(self) -> str:
        if self.place is None:
            return f"it {self.cause}"
        file, function, line = self.place
        return f"{function}, in {file} at line {line}, {self.cause}"


def missing_functions(missing: Mapping[tuple[Node, str], Untranslated]) -> Error:
    lines = []
    labelled = {node: one.label for (node, _), one in missing.items()}
    for (node, column), one in missing.items():
        lines.append(f"{one.label}: {node.operator.replace('UDF', 'LambdaOp')} on {listing(node.selected)}")
        lines.append(f"  for {column}: {one}" if column else f"  {one}")
        lines += [f"  {line}" for line in describe(node)[1:]]
    lines += [
        "",
        "Leave those columns out, or replace each ... with an expression, in which x is the column:",
        "",
        "workflow:",
        "  functions:",
    ]
    lines += [
        f'    {json.dumps(label, ensure_ascii=False) if not label[0].isalpha() else label}: "..."'
        for label in labelled.values()
    ]
    lines += [
        "",
        "or run the real NVTabular, which is far slower and executes the pickle:",
        "",
        "workflow:",
        "  engine: nvtabular",
    ]
    count = f"{len(labelled)} user function{'s' if len(labelled) > 1 else ''}"
    return SpecError(
        f"the outputs need {count} that cannot be translated", "\n".join(lines), key=("workflow", "functions")
    )
