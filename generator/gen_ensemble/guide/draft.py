"""A first spec, from the artifacts alone."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from gen_ensemble.deploy.wheel import PACKAGE, TEMPLATES
from gen_ensemble.errors import Error, SpecError, suggest
from gen_ensemble.guide.artifacts import framework_of
from gen_ensemble.guide.exported import pytorch_inputs
from gen_ensemble.models.hugectr.dump import find_dump
from gen_ensemble.repository.images import default_image
from gen_ensemble.repository.manifest import files_in
from gen_ensemble.spec.schema import json_schema
from gen_ensemble.workflow.read import read_workflow
from gen_ensemble.workflow.saved import Workflow

SCHEMA_FILE = "gen-ensemble.schema.json"
_HEADER = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
_EXAMPLES = TEMPLATES.with_name("examples")


def _text(value: object) -> str:
    """JSON is YAML, and keeps every name as text."""
    return json.dumps(value, ensure_ascii=False)


def _ranges(names: list[str]) -> list[str]:
    """I1, I2, I3 as I{1..3}."""
    match = re.fullmatch(r"(.*?)([1-9]\d*|0)", names[0]) if len(names) > 2 else None
    numbers = range(int(match[2]), int(match[2]) + len(names)) if match else range(0)
    return (
        [f"{match[1]}{{{numbers[0]}..{numbers[-1]}}}"]
        if match and names == [f"{match[1]}{n}" for n in numbers]
        else names
    )


def _hugectr(model: Path, workflow: Workflow | None, slot_sizes: Callable[[], str]) -> list[str]:
    dump = find_dump(model, None)
    network, outputs = dump.network, workflow.output.outputs if workflow else {}
    sparse = [name for name, one in outputs.items() if "embedding_sizes" in one.properties]
    dense = [name for name, one in outputs.items() if name not in sparse and str(one.type).startswith("float")]
    lines = ["  runtime: onnx  # runs anywhere; native needs a GPU and the Merlin image"]
    for key, names, count in (("dense", dense, network.dense_width), ("sparse", sparse, network.slots)):
        names = names if workflow else [f"{key}_{number}" for number in range(1, count + 1)]
        if len(names) == count:
            lines.append(
                f"  {key}: {_text(_ranges(names))}  # CHECK: this must be the order of the training files' columns"
            )
        elif count:
            lines.append(f"  # {key}: []  # TODO: {count} columns, in training order")
    if network.slots == 1 or all(table.embedding.slot_sizes and table.slot_ids is not None for table in dump.tables):
        return lines
    if sizes := " ".join(slot_sizes().split()):
        chosen = sizes if sizes.isalpha() else [int(one) for one in re.findall("[0-9]+", sizes)]
        return [*lines, f"  slot_size_array: {chosen}"]
    return [
        *lines,
        "  # TODO: the dump does not record this, and a wrong guess gives plausible, wrong scores. Give the list that",
        "  # DataReaderParams got in training, `workflow` if that was the workflow's cardinalities, or `none`.",
        "  # slot_size_array: workflow",
    ]


def name_after(artifact: Path) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", artifact.resolve().stem).strip("_") or "model"


def draft(path: Path, name: str, workflow: Path | None, model: Path | None, slot_sizes: Callable[[], str]) -> str:
    def relative(artifact: Path) -> str:
        return _text(Path(os.path.relpath(artifact, path.parent.resolve())).as_posix())

    saved, framework = read_workflow(workflow) if workflow else None, framework_of(model) if model else ""
    lines = [f"name: {_text(name)}  # clients call {name}_ens"]
    if workflow:
        lines += ["", "workflow:", f"  path: {relative(workflow)}"]
    if model:
        lines += ["", "model:", f"  framework: {framework}", f"  path: {relative(model)}"]
        lines += _hugectr(model, saved, slot_sizes) if framework == "hugectr" else []
        if framework == "pytorch" and (inputs := pytorch_inputs(model)):
            lines.append("  inputs:  # as the model's config.pbtxt had them")
            lines += [f"    {_text(tensor)}: {_text(settings)}" for tensor, settings in inputs.items()]
        lines += [
            "",
            "# Without top_k, the response holds the model's own outputs.",
            "# top_k:",
            "#   k: 10",
            "#   over: rows  # each row is one candidate; or catalog, if each row scores every item",
            "#   item: item_id  # the request column whose values are returned",
        ]
    image = default_image(["tensorflow"] if framework == "tensorflow" else [])
    return "\n".join([*lines, "", "target:", f"  image: {image}", ""])


def write_files(files: dict[Path, str | Path], spec: Path, force: bool) -> None:
    """All or, if one is in the way, none. The spec gets a schema beside it for editors."""
    taken = [path for path in files if path.exists() and not force]
    if taken:
        raise Error("this file exists already", "Choose another place with --output, or pass --force.", where=taken[0])
    for path, content in {
        **files,
        spec: _HEADER + str(files[spec]),
        spec.with_name(SCHEMA_FILE): json_schema(),
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(content, path) if isinstance(content, Path) else path.write_text(content, encoding="utf-8")


def example_files(name: str, spec: Path) -> dict[Path, str | Path]:
    known = sorted(path.name for path in _EXAMPLES.iterdir() if path.is_dir())
    if name not in known:
        raise SpecError(f"there is no example {name}", suggest(name, known), where="--example")
    folder = _EXAMPLES / name
    # In a checkout, the Criteo example's spec is the project's own.
    source = folder / "spec.yaml" if (folder / "spec.yaml").exists() else PACKAGE.parent.parent / "spec.yaml"
    text = re.sub(r"(?m)^output:.*\n", "", source.read_text(encoding="utf-8").replace(f"examples/{name}/", ""))
    needed = (one for one in files_in(folder) if one.startswith(("workflow/", "model", "rows.")))
    return {spec: text, **{spec.parent / one: folder / one for one in needed}}
