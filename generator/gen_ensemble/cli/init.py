from __future__ import annotations

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gen_ensemble.cli import terminal
from gen_ensemble.errors import Error, SpecError, listing


def init(
    folder: Annotated[
        Path | None, Argument(metavar="[FOLDER]", help="A folder to search, such as an export of merlin-systems.")
    ] = None,
    workflow: Annotated[Path | None, Option(metavar="FOLDER", help="What NVTabular's Workflow.save wrote.")] = None,
    model: Annotated[Path | None, Option(metavar="PATH", help="The trained model, or a folder to search.")] = None,
    query_tower: Annotated[
        Path | None, Option(metavar="PATH", help="Retrieval: the model that makes a query. --model is then the ranker.")
    ] = None,
    item_tower: Annotated[
        Path | None, Option(metavar="PATH", help="Retrieval: the model that makes the items' vectors.")
    ] = None,
    embeddings: Annotated[
        Path | None, Option(metavar="PATH", help="Retrieval: those vectors, as Parquet, Faiss or .npy.")
    ] = None,
    item: Annotated[
        str | None, Option(metavar="COLUMN", help="Retrieval: the item ids. Default: what the artifacts prove.")
    ] = None,
    table: Annotated[
        list[str] | None, Option(metavar="PATH[:KEY]", help="Features to look up. Default key: what the data proves.")
    ] = None,
    example: Annotated[
        str | None, Option(metavar="NAME", help="Write an example: criteo, movielens, next-item, ranking or shop.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The spec to write.")] = Path("spec.yaml"),
    name: Annotated[str | None, Option(help="Default: from the folder's or the model's name.")] = None,
    slot_sizes: Annotated[
        str | None, Option(metavar="SIZES", help="HugeCTR: training's list, workflow or none.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace existing files.")] = False,
) -> None:
    """Draft a spec from a workflow, models and tables, or write an example."""
    from gen_ensemble.frontends.nvtabular.read import read_workflow
    from gen_ensemble.tools.init.artifacts import (
        find_artifacts,
        holds_artifacts,
        holds_only_data,
        refuse_checkpoints_in,
    )
    from gen_ensemble.tools.init.draft import (
        TRAINING_SCRIPT,
        draft,
        draft_without_models,
        example_files,
        name_after,
        tables_of,
        write_files,
    )
    from gen_ensemble.tools.init.exported import find_exported
    from gen_ensemble.tools.init.sources import find_sources
    from gen_ensemble.tools.init.stages import StageArtifacts, find_embeddings, find_models, find_tables, retrieving

    def ask() -> str:
        if slot_sizes is not None or not sys.stdin.isatty():
            return slot_sizes or ""
        question = "Which slot_size_array did training use? Give the list, `workflow` or `none`, or leave it for later"
        return str(typer.prompt(question, default="", show_default=False, err=True))

    stages = StageArtifacts(query_tower, item_tower, embeddings, item, model)
    if bool(example) == bool(folder or workflow or model or stages.retrieves):
        raise SpecError("give a folder, or --workflow, --model or both, or else --example")
    if example and table:
        raise SpecError("an example comes with its own data", "Leave this out.", where="--table")
    name = name or name_after(folder or model or query_tower or workflow or output)
    output = output / "spec.yaml" if output.is_dir() else output
    exported = find_exported(folder, output) if folder else None
    if exported:
        stages = exported.completing(stages)
        model = stages.ranker
        folder = None
    if folder and not (workflow or model or table or stages.retrieves):
        refuse_checkpoints_in(folder)
    if folder and not (workflow or model or query_tower or item_tower) and holds_only_data(folder):
        found = find_sources(folder, stages, tables_of(table or (), None))
        text, undecided = draft_without_models(output, name, found)
        write_files({output: text}, output, force)
        _conclude(output, undecided, is_example=False)
        return
    if model and holds_artifacts(model):
        refuse_checkpoints_in(model)
        workflow, inside = find_artifacts(model, workflow, None)
        model = inside or model
    if folder:
        stages = find_models(folder, replace(stages, ranker=model))
        workflow, only = find_artifacts(folder, workflow, stages.query_tower or stages.ranker)
        model = stages.ranker if stages.retrieves else only
    searched = folder if stages.retrieves else None
    saved = read_workflow(workflow) if searched and workflow else None
    tables = tables_of(table or (find_tables(searched, saved) if searched and saved else ()), workflow)
    if searched and not (embeddings or item_tower):
        stages = replace(stages, embeddings=find_embeddings(searched, stages, saved, tables))
    retrieval = retrieving(stages, tables) if stages.retrieves else None
    files: dict[Path, str | Path] = (
        example_files(example, output)
        if example
        else {output: draft(output, name, workflow, model, tables, ask, retrieval, exported)}
    )
    write_files(files, output, force)
    if output not in files:
        script = output.with_name(TRAINING_SCRIPT)
        print(*files, sep="\n")
        terminal.say(f"Next: pip install lightgbm pandas && python {shlex.quote(str(script))} [FOLDER]")
        terminal.say("FOLDER holds GroupLens's ml-latest-small. Without one, the script downloads it.")
        return
    undecided = {f"tables.{table.name}.key": table.comment for table in tables if table.key is None}
    if retrieval and retrieval.item is None:
        undecided["retrieve.item"] = retrieval.comment
    for key, names in retrieval.strangers.items() if retrieval else ():
        undecided[f"retrieve.sources.nearest.{key}"] = f"it also takes {listing(names)}; see the comment there"
    _conclude(output, undecided, is_example=bool(example))


def _conclude(output: Path, undecided: dict[str, str], is_example: bool) -> None:
    from gen_ensemble.compiler.build import plan_only

    print(output)
    if undecided:
        lines = (f"{output}: {key}: {comment}" for key, comment in undecided.items())
        terminal.note("\n".join(["before it builds, this is yours to decide:", *lines]))
        return
    try:
        if not is_example:
            plan_only(output)
        terminal.say(f"Next: gen-ensemble build {shlex.quote(str(output))}")
    except Error as error:
        terminal.note(f"before it builds, this is yours to decide:\n{error}")


def schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    from gen_ensemble.spec.schema import json_schema

    print(json_schema(), end="")
