"""A workflow in a few facts, for `inspect`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gen_ensemble.frontends.nvtabular.saved import Node, Workflow
from gen_ensemble.frontends.nvtabular.user_code import labels

_WIRING = ("SelectionOp", "SubsetColumns", "ConcatColumns")


def summarize(
    workflow: Workflow, nodes: Sequence[Node], translations: Mapping[tuple[Node, str], str]
) -> dict[str, Any]:
    """`nodes` are those that are used. A vocabulary's size counts its reserved ids."""
    used = [node for node in reversed(workflow.nodes) if node in nodes]
    encoded = (
        (name, one.properties) for node in used if node.operator == "Categorify" for name, one in node.outputs.items()
    )
    # As `workflow.functions` takes them.
    translated: dict[str, Any] = {}
    labelled = labels(workflow)
    for (node, column), text in translations.items():
        label = labelled[node]
        translated[label] = translated.get(label, {}) | {column: text} if column and len(node.outputs) > 1 else text
    return {
        "operators": list(dict.fromkeys(node.operator for node in used if node.operator not in _WIRING)),
        "functions": [label for node, label in labelled.items() if node in used],
        "vocabularies": {
            name: saved["embedding_sizes"]["cardinality"] for name, saved in encoded if "embedding_sizes" in saved
        },
        **({"translations": translated} if translated else {}),
    }
