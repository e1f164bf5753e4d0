"""A first spec, from the artifacts alone."""

from __future__ import annotations

import functools
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gen_ensemble.data import storage
from gen_ensemble.deploy.wheel import PACKAGE, TEMPLATES
from gen_ensemble.errors import Error, SpecError, suggest
from gen_ensemble.frontends.nvtabular.read import read_workflow
from gen_ensemble.frontends.nvtabular.saved import Workflow
from gen_ensemble.models.framework import Drafting, quoted
from gen_ensemble.models.registry import FRAMEWORKS
from gen_ensemble.repository.images import default_image
from gen_ensemble.repository.manifest import files_in
from gen_ensemble.spec.schema import json_schema
from gen_ensemble.tools.export.spec_text import spec_text
from gen_ensemble.tools.init.artifacts import framework_of
from gen_ensemble.tools.init.exported import ExportedParts
from gen_ensemble.tools.init.keys import Drafted, draft_tables
from gen_ensemble.tools.init.source_lines import IDS_QUESTION, POPULAR, drafted_sources, fallback_lines, popular_source
from gen_ensemble.tools.init.sources import PlainSources, find_popularity
from gen_ensemble.tools.init.stages import Retrieving

SCHEMA_FILE = "gen-ensemble.schema.json"
_HEADER = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
_EXAMPLES = TEMPLATES.with_name("examples")
_TOP_K = ("", "top_k:", "  k: 10", "  over: candidates")
_DATA = (".pt", ".parquet")
TRAINING_SCRIPT = "train.py"


def _drafting(model: Path, workflow: Workflow | None, slot_sizes: Callable[[], str]) -> Drafting:
    outputs = workflow.output.outputs if workflow else {}
    categorical = [name for name, column in outputs.items() if "embedding_sizes" in column.properties]
    floats = [
        name for name, column in outputs.items() if name not in categorical and str(column.type).startswith("float")
    ]
    return Drafting(model, workflow is not None, categorical, floats, slot_sizes)


def name_after(artifact: Path) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", artifact.resolve().stem).strip("_") or "model"


def tables_of(given: Sequence[str], workflow: Path | None) -> list[Drafted]:
    nodes = read_workflow(workflow).nodes if workflow and given else ()
    return draft_tables(given, {name for node in nodes if node.operator == "Categorify" for name in node.inputs})


def draft(
    path: Path,
    name: str,
    workflow: Path | None,
    model: Path | None,
    tables: Sequence[Drafted],
    slot_sizes: Callable[[], str],
    retrieval: Retrieving | None = None,
    exported: ExportedParts | None = None,
) -> str:
    relative = functools.partial(_relative, path)

    def keys_of(artifact: Path) -> list[str]:
        if exported and (keys := exported.models.get(artifact)):
            is_converted = keys.get("runtime") == "onnx"
            backends.append("onnxruntime" if is_converted else FRAMEWORKS[keys["framework"]].drafted_backend)
            return spec_text(keys).splitlines()
        framework = framework_of(artifact)
        backends.append(framework.drafted_backend)
        own = framework.draft(_drafting(artifact, saved, slot_sizes))
        return [f"framework: {framework.name}", f"path: {relative(artifact)}", *own]

    saved = read_workflow(workflow) if workflow else None
    backends = list[str]()
    lines = [_name_line(name)]
    if workflow:
        lines += ["", "workflow:", f"  path: {relative(workflow)}"]
    lines += _table_lines(tables, relative)
    for key, section in exported.sections.items() if exported else ():
        lines += ["", *spec_text({key: section}).splitlines()] if section else []
    # A model's candidates stay its own unless the user asks for more, so this source is only suggested.
    popular = popular_source(find_popularity(tables, retrieval.item if retrieval else None))
    popular = replace(popular, question=popular.question or "For users of whom nothing is known:")
    if retrieval:
        sources = ["nearest:", *_indented(_nearest(retrieval, keys_of, relative)), *popular.lines()]
        lines += _retrieve_lines(retrieval.item, retrieval.comment, sources)
    if model:
        lines += ["", "model:", *_indented(keys_of(model))]
    if retrieval:
        lines += [*_TOP_K, *_indented(fallback_lines([popular]))]
    elif model:
        lines += [
            "",
            "# Without top_k, the response holds the model's own outputs.",
            "# top_k:",
            "#   k: 10",
            "#   over: rows  # each row is one candidate; or catalog, if each row scores every item",
            "#   item: item_id  # the request column whose values are returned",
        ]
    image = default_image(backends)
    return "\n".join([*lines, "", "target:", f"  image: {image}", ""])


def draft_without_models(path: Path, name: str, found: PlainSources) -> tuple[str, dict[str, str]]:
    """Also returns, by key, what the user must decide before it builds."""
    relative = functools.partial(_relative, path)
    sources = list(drafted_sources(found, relative))
    active = [source.name for source in sources if not source.question]
    lines = [_name_line(name), *_table_lines(found.tables, relative)]
    if set(active) <= {POPULAR}:
        comment = "# Every user gets the same items, but a request needs a column to tell how many users it holds."
        if all(table.key == found.item for table in found.tables):
            lines += ["", comment, "inputs:", "  user_id: {dtype: int64}  # or any other that clients will send"]
    lines += _retrieve_lines(found.item, found.comment, [line for source in sources for line in source.lines()])
    lines += [*_TOP_K, *_indented(fallback_lines(sources)), "", "target:", f"  image: {default_image([])}", ""]
    undecided = {f"tables.{table.name}.key": table.comment for table in found.tables if table.key is None}
    if found.item is None:
        undecided["retrieve.item"] = found.comment
    elif not active:
        undecided["retrieve.sources"] = "the files prove no source; see the comments there"
    return "\n".join(lines), undecided


def _relative(spec: Path, artifact: Path) -> str:
    return quoted(Path(os.path.relpath(artifact, spec.parent.resolve())).as_posix())


def _name_line(name: str) -> str:
    return f"name: {quoted(name)}  # clients call {name}_ens"


def _table_lines(tables: Sequence[Drafted], relative: Callable[[Path], str]) -> list[str]:
    lines = ["", "tables:  # clients send the keys, and none of the other columns"] if tables else []
    for table in tables:
        location = quoted(table.location) if storage.is_url(table.location) else relative(Path(table.location))
        lines += [f"  {quoted(table.name)}:", f"    path: {location}", f"    key:{_choice(table.key, table.comment)}"]
    return lines


def _retrieve_lines(item: str | None, comment: str, sources: Sequence[str]) -> list[str]:
    keys = [f"item:{_choice(item, comment)}", "sources:", *_indented(sources)]
    keys += ["# exclude: [seen]  # list columns of item ids", "# where: stock > 0"]
    return ["", "retrieve:", *_indented(keys)]


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _choice(value: str | None, comment: str) -> str:
    # A column's name may hold a line break, which would end the comment.
    return ("" if value is None else f" {quoted(value)}") + (f"  # {' '.join(comment.split())}" if comment else "")


def _nearest(retrieval: Retrieving, keys_of: Callable[[Path], list[str]], relative: Callable[[Path], str]) -> list[str]:
    def tower(key: str, artifact: Path) -> list[str]:
        lines = keys_of(artifact)
        if names := retrieval.strangers.get(key):
            held = ", ".join(f"{quoted(name)}: {{value: 0}}" for name in names)
            lines += [
                f"# This tower also takes {', '.join(map(quoted, names))}, which belongs to the other side.",
                "# Merlin's Tags.USER_ID selects every id, which can cause that.",
                "# Train again without it, or hold it at one code. The choice of code changes the answers:",
                f"# inputs: {{{held}}}",
            ]
        return [f"{key}:", *_indented(lines)]

    stages = retrieval.stages
    assert stages.query_tower
    source = tower("model", stages.query_tower)
    if stages.embeddings:
        other = f"  # or run {relative(stages.item_tower)} as `item_model`" if stages.item_tower else ""
        source.append(f"embeddings: {relative(stages.embeddings)}{other}")
        if retrieval.lacks_ids:
            source += IDS_QUESTION
    elif stages.item_tower:
        source += tower("item_model", stages.item_tower)
    return [*source, "k: 100  # candidates for each user", "# metric: dot  # or cosine or l2, as in training"]


def write_files(files: dict[Path, str | Path], spec: Path, force: bool) -> None:
    """Writes all the files or, if one is in the way, none. The spec gets a schema beside it for editors."""
    taken = [path for path in files if path.exists() and not force]
    if taken:
        raise Error("this file exists already", "Choose another place with --output, or pass --force.", where=taken[0])
    if spec in files:
        files = {**files, spec: _HEADER + str(files[spec]), spec.with_name(SCHEMA_FILE): json_schema()}
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(content, path) if isinstance(content, Path) else path.write_text(content, encoding="utf-8")


def example_files(name: str, spec: Path) -> dict[Path, str | Path]:
    known = sorted(path.name for path in _EXAMPLES.iterdir() if path.is_dir())
    if name not in known:
        raise SpecError(f"there is no example {name}", suggest(name, known), where="--example")
    folder = _EXAMPLES / name
    if not (folder / "rows.parquet").exists():
        # Its data may not be shipped, so it has only specs and the script that trains what they name.
        return {spec.parent / path.name: path for path in [*sorted(folder.glob("*.yaml")), folder / TRAINING_SCRIPT]}
    # In a checkout, the Criteo example's spec is the project's own.
    source = folder / "spec.yaml" if (folder / "spec.yaml").exists() else PACKAGE.parent.parent / "spec.yaml"
    text = re.sub(r"(?m)^output:.*\n", "", source.read_text(encoding="utf-8").replace(f"examples/{name}/", ""))
    needed = (name for name in files_in(folder) if name.startswith(("workflow/", "model")) or name.endswith(_DATA))
    return {spec: text, **{spec.parent / name: folder / name for name in needed}}
