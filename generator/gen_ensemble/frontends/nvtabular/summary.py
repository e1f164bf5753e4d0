"""Summarizes a workflow for `inspect`: its operators, user functions, vocabulary sizes and translations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gen_ensemble.frontends.nvtabular.saved import Node, Workflow
from gen_ensemble.frontends.nvtabular.user_code import labels

_WIRING = ("SelectionOp", "SubsetColumns", "ConcatColumns")


def summarize(
    workflow: Workflow, nodes: Sequence[Node], translations: Mapping[tuple[Node, str], str]
) -> dict[str, Any]:
    """Summarize the part of the workflow that `nodes` make up. A vocabulary's size includes its reserved ids."""
    used = [node for node in reversed(workflow.nodes) if node in nodes]
    encoded = (
        (name, output.properties)
        for node in used
        if node.operator == "Categorify"
        for name, output in node.outputs.items()
    )
    # The translations are given in the form that `workflow.functions` takes.
    translated: dict[str, Any] = {}
    node_labels = labels(workflow)
    for (node, column), text in translations.items():
        label = node_labels[node]
        is_per_column = column and len(node.outputs) > 1
        translated[label] = translated.get(label, {}) | {column: text} if is_per_column else text
    return {
        "operators": list(dict.fromkeys(node.operator for node in used if node.operator not in _WIRING)),
        "functions": [label for node, label in node_labels.items() if node in used],
        "vocabularies": {
            name: properties["embedding_sizes"]["cardinality"]
            for name, properties in encoded
            if "embedding_sizes" in properties
        },
        **({"translations": translated} if translated else {}),
    }
