"""Brings what an earlier format wrote up to date, in memory. The files stay as they are."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gen_ensemble.repository.config import versions
from gen_ensemble.repository.stages import WORKFLOW, Probe, Stage


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a manifest's values in the current format."""
    if "packaged" not in values:
        tables = values.get("summary", {}).get("tables", {})
        packaged = {
            column: name for name, table in tables.items() for column in table["columns"] if column != table["key"]
        }
        values = values | {"packaged": packaged}
    if values["format_version"] < 2 and values.get("top_k") == "rows":
        return values | {"merge": {"k": values["k"], "within": values["ranked_within"]}}
    return values


def format_1_stages(repository: Path, entry: str) -> tuple[Stage, ...]:
    """Format 1 named the workflow's columns in its first graph, and did not record the names of the model's outputs."""
    import onnx  # which `predict` otherwise does without

    name = entry.removesuffix("_ens")
    step = f"{name}_nvt" if (repository / f"{name}_nvt").is_dir() else name
    model = onnx.load(versions(repository / step)[-1] / "model.onnx", load_external_data=False)
    metadata = {item.key: item.value for item in model.metadata_props}
    tensors = json.loads(metadata.get("gen_ensemble.columns", "{}"))
    columns = {
        column: {part: Probe(step, tensor) for part, tensor in parts.items()} for column, parts in tensors.items()
    }
    return (Stage(WORKFLOW, columns),)
