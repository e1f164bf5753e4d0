"""Builds the error that lists the user's functions that cannot be translated, and says what to do about them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.frontends.nvtabular.saved import Node
from gen_ensemble.frontends.nvtabular.user_code import describe


@dataclass(frozen=True)
class Untranslated:
    """A user function that cannot be translated, and the reason."""

    label: str
    # The cause completes a sentence that begins with "it".
    cause: str
    # The location is the file, the function and the line.
    location: tuple[str, str, int] | None

    def __str__(self) -> str:
        if self.location is None:
            return f"it {self.cause}"
        file, function, line = self.location
        return f"{function}, in {file} at line {line}, {self.cause}"


def missing_functions(missing: Mapping[tuple[Node, str], Untranslated]) -> Error:
    lines = []
    node_labels = {node: function.label for (node, _), function in missing.items()}
    for (node, column), function in missing.items():
        lines.append(f"{function.label}: {node.operator.replace('UDF', 'LambdaOp')} on {listing(node.selected)}")
        lines.append(f"  for {column}: {function}" if column else f"  {function}")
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
        for label in node_labels.values()
    ]
    lines += [
        "",
        "or run the real NVTabular, which is far slower and executes the pickle:",
        "",
        "workflow:",
        "  engine: nvtabular",
    ]
    count = f"{len(node_labels)} user function{'s' if len(node_labels) > 1 else ''}"
    return SpecError(
        f"the outputs need {count} that cannot be translated", "\n".join(lines), key=("workflow", "functions")
    )
