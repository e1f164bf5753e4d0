"""The keys of a spec, with their types and defaults."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from gen_ensemble.errors import Key
from gen_ensemble.sections import Columns, ColumnType, Count, OneOrMore, Section, Text, as_tuple, matching
from gen_ensemble.spec.encoders import Encoders
from gen_ensemble.spec.live import FeastSpec
from gen_ensemble.spec.model import ModelSpec
from gen_ensemble.spec.retrieve import Formula, RetrieveSpec

PIPELINE_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"


def _marker(value: object) -> object:
    if not isinstance(value, int | float | str):
        raise ValueError("expected a number, a string or `none`")
    return value


def _expression(value: object) -> object:
    if not all(isinstance(element, str) for element in (value.values() if isinstance(value, dict) else [value])):
        raise ValueError("expected an expression in quotes, or one for each output column")
    return value


Name = Annotated[
    str,
    matching(
        PIPELINE_NAME,
        "a name goes into URLs and folder names, so use up to 100 letters, digits, `_`, `.` and `-`",
    ),
]
Root = Annotated[
    Text,
    matching(r"(/(?!\.\.?(/|$))[^/]+)+/?", "give an absolute path in the container, such as /models"),
    matching(r"[^$`'\"\\]*", "a Dockerfile cannot carry quotes, `$` or backslashes in a path"),
    AfterValidator(lambda path: path.rstrip("/")),
]
Image = Annotated[str, matching(r"[a-zA-Z0-9][a-zA-Z0-9_./:@-]*", "give an image reference, as NAME:TAG")]


class WorkflowSpec(Section):
    path: Text
    """The folder that `Workflow.save` wrote."""
    engine: Literal["compiled", "nvtabular"] = "compiled"
    """`nvtabular` runs the real library, and executes the pickle."""
    columns: Annotated[Columns, Field(min_length=1)] | None = None
    """Without a model: the output columns to serve. Default: all."""
    drop_rows: bool | None = None
    """Obey Filter, Dropna and inner joins. Default: only when no model follows."""
    hash: Literal["murmur3", "murmur3-legacy"] | None = None
    """The hash that training used. Needed only if a served column is hashed."""
    functions: dict[Text, Annotated[str | dict[str, str], BeforeValidator(_expression)]] = {}
    """An expression for each user function, by the label that the build prints."""
    modules: list[Text] = []
    """Engine `nvtabular`: your own Python files or packages that the workflow imports."""


Order = list[int | float | str] | Literal["value"]


def _order(value: object) -> object:
    kinds = {type(element) for element in value} if isinstance(value, list) else set()
    if value != "value" and not (kinds and (kinds == {str} or kinds <= {int, float})):
        raise ValueError("expected a list of texts, a list of numbers, or `value`")
    if isinstance(value, list) and len(set(value)) < len(value):
        raise ValueError("a value is listed twice")
    return value


class InputSpec(Section):
    dtype: ColumnType | None = None
    """The type that clients send. Default: what the workflow or the model takes."""
    null_value: Annotated[int | float | str, BeforeValidator(_marker)] | None = None
    """The value that stands for null, or `none`."""
    list: bool | None = None
    """Whether each row holds a list, where no workflow says so."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """What divides a text cell into a list, as `|` does in `Action|Comedy`."""
    default: Any = None
    """The value of a row that lacks the column, where rows rather than tensors are given. It may be `null`."""
    timezone: Text | None = None
    """The zone that a time had in training, such as `UTC` or `Asia/Tokyo`. Default: its vocabulary's or sample's."""
    order: Annotated[Order, BeforeValidator(_order)] | None = None
    """How Groupby sorts a pandas category: its values from lowest to highest, or `value` for their natural order."""


class TableSpec(Section):
    path: Text | None = None
    """Its raw rows: a file, folder, glob or URL that `predict` could read. A table has this or `feast`."""
    feast: FeastSpec | None = None
    """Read its rows from Feast for each request."""
    key: OneOrMore
    """The column that identifies a row, or several. It is looked up by the raw columns of these names."""
    by: OneOrMore | None = None
    """The raw column to look it up by instead, or one for each key. If that holds lists, each column becomes a list."""
    rename: dict[Text, Text] = {}
    """New names for its columns, by their stored names. `key` and `columns` use the new ones."""
    prefix: Annotated[str, matching(r"[^\x00-\x1f\x7f\ud800-\udfff]*", "it has a control character")] = ""
    """Put before the name of each column that it supplies."""
    columns: Columns | None = None
    """The columns that it may supply, without the prefix. Default: all. Only those that are needed are packaged."""
    missing: Literal["nulls", "refuse"] = "nulls"
    """An unknown or null key gives a row of nulls, or fails the request."""

    @property
    def keys(self) -> tuple[str, ...]:
        return as_tuple(self.key)

    @property
    def by_columns(self) -> tuple[str, ...]:
        return as_tuple(self.by)


class ExploreSpec(Section):
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    """Results are drawn from softmax(score / temperature), without replacement."""
    seed: Text
    """The request column that decides the draw. One value gives one answer."""


class TopKSpec(Section):
    k: Annotated[int, Field(ge=1, le=100_000)]
    """How many results to return."""
    over: Literal["catalog", "rows", "candidates"]
    """`catalog`: each row scores every item. `rows`: each row is one candidate. `candidates`: those of `retrieve`."""
    item: Text | None = None
    """The request column whose original values are returned. Required for `catalog`."""
    score: Text | None = None
    """The model output to rank by, or an expression over outputs and raw columns."""
    max_per: dict[Text, Count] = {}
    """By raw column: the most results that may share one of its values. Nulls are not limited. A list counts for
    each of its distinct values."""
    pin: dict[Text, Annotated[list[Count], Field(min_length=1)]] = {}
    """`candidates` only. By source: the positions, from 1, at which its first items stand."""
    fallback: list[Text] = []
    """`candidates` only: the sources whose items come after all that rank, in this order."""
    explore: ExploreSpec | None = None
    """Draw the results at random, with better ones more likely. With `over: rows` it needs `item`."""
    ids: Text | None = None
    """`catalog` only: the output that holds the encoded id of each score, or `none`. Default: what the sample shows."""
    group: Text | None = None
    """`rows` only: rank within each value of this request column. Default: the whole request."""
    exclude_seen: bool = False
    """`catalog` only: never return an item that the request holds for that row or session."""


class StepSpec(Section):
    device: Literal["cpu", "gpu"] | None = None
    """Default: `cpu`, except for native HugeCTR."""
    instances: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Copies of the step that run at once. Default: as many as the server's cores can run, or 1 on a GPU."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Threads within one request. Default: 1 in a server that runs the step on the CPU."""
    dynamic_batching: bool | None = None
    """Model only: merge concurrent requests. Default: wherever one cannot fail or change another."""
    warmup: bool = True
    """Model only: run a row of the sample while loading."""
    config: dict[str, Any] = {}
    """Any other `config.pbtxt` field."""


# No request can hold a longer text or list.
LONGEST = 2**31 - 1


class ServingSpec(Section):
    max_rows: Annotated[int, Field(ge=1, le=2**24)] = 1024
    """The most rows in a request."""
    max_text_length: Annotated[int, Field(ge=1, le=LONGEST)] = 250_000
    """The most characters in one text of a request."""
    max_list_length: Annotated[int, Field(ge=1, le=LONGEST)] = 100_000
    """The most elements in one list of a request."""
    version: Count = 1
    """The number of every model's version folder."""
    fuse: bool | None = None
    """Merge the steps into one ONNX model, which runs with the settings under `model` and does not batch.
    Default: wherever that leaves every other setting in force."""
    workflow: StepSpec = StepSpec()
    """The step that validates and preprocesses."""
    model: StepSpec = StepSpec()
    """The model's step."""
    towers: dict[Text, StepSpec] = {}
    """By source: its query model's step, which then stays a step of its own. Default: the settings under `model`."""
    top_k: StepSpec = StepSpec()
    """The step that ranks, or shapes the response."""


class TargetSpec(Section):
    root: Root = "/models"
    """Where the repository lies in the container."""
    image: Image | None = None
    """The Triton image. Default: a fixed one that has the needed backends."""
    gateway: bool = False
    """Also write the gateway's image, which Compose puts in front of Triton and Cloud Build pushes."""


class Spec(Section):
    name: Name
    """Clients call the model `NAME_ens`."""
    output: Text | None = None
    """The output folder. Default: `build/NAME`."""
    sample: Text | None = None
    """Request rows to test the build with. Default: rows generated from the vocabularies."""
    expected: Text | None = None
    """What your own code scored for `sample`: a column for each model output, or a lone one. It must be matched."""
    workflow: WorkflowSpec | None = None
    """The fitted NVTabular workflow."""
    encoders: Encoders = {}
    """How raw columns become the model's inputs, in place of a workflow or for columns that it does not give."""
    tables: dict[Text, TableSpec] = {}
    """Columns that the server looks up, so that clients need not send them."""
    inputs: dict[Text, InputSpec] = {}
    """How request columns travel. A key is a name or a glob, and a later match wins."""
    features: dict[Text, Formula] = {}
    """Raw columns of your own, each an expression over the request, the tables, the sources and other features."""
    retrieve: RetrieveSpec | None = None
    """Find each user's candidates in a catalogue."""
    model: ModelSpec | None = None
    """The trained model. After `retrieve`, it scores each candidate."""
    top_k: TopKSpec | None = None
    """Return the best results instead of the model's outputs."""
    keep: Columns = []
    """Raw columns to repeat in the response."""
    serving: ServingSpec = ServingSpec()
    """How Triton runs the steps."""
    target: TargetSpec = TargetSpec()
    """The container."""

    def tower_step(self, source: str) -> str:
        return f"{self.name}_query_{source}"

    def step_settings(self, step: str, role: str = "model") -> tuple[StepSpec, Key]:
        """Returns the settings of the step with this name and role, and the key at which they stand."""
        for source, settings in self.serving.towers.items():
            if step == self.tower_step(source):
                return settings, ("serving", "towers", source)
        return getattr(self.serving, role), ("serving", role)

    def formulas(self) -> dict[Key, str]:
        """Returns the expressions that read raw columns, by the key at which each stands."""
        found: dict[Key, str | None] = {("features", name): text for name, text in self.features.items()}
        found["top_k", "score"] = self.top_k.score if self.top_k else None
        if self.retrieve:
            found["retrieve", "where"] = self.retrieve.where
            found["retrieve", "shortlist", "score"] = self.retrieve.shortlist.score if self.retrieve.shortlist else None
        found |= self._of_sources("sort", "when", "where")
        return {spec_path: text for spec_path, text in found.items() if text}

    def models(self) -> dict[Key, ModelSpec]:
        """Returns the models by the key at which each stands."""
        shortlist = self.retrieve.shortlist if self.retrieve else None
        found = {("model",): self.model, ("retrieve", "shortlist", "model"): shortlist.model if shortlist else None}
        return {key: model for key, model in found.items() if model} | self._of_sources("model", "item_model")

    def source_files(self) -> dict[Key, str]:
        """Returns the paths of the sources' embeddings and neighbours, by key."""
        return {key: path for key, path in self._of_sources("embeddings", "neighbors").items() if isinstance(path, str)}

    def vocabulary_files(self) -> dict[Key, str]:
        """Returns the paths of the encoders' vocabularies, by key."""
        encoders = self.encoders.items()
        return {("encoders", name, "vocabulary"): entry.vocabulary for name, entry in encoders if entry.vocabulary}

    def _of_sources(self, *keys: str) -> dict[Key, Any]:
        sources = self.retrieve.sources if self.retrieve else {}
        return {
            ("retrieve", "sources", name, key): value
            for name, source in sources.items()
            for key in keys
            if (value := getattr(source, key))
        }


def json_schema() -> str:
    return (
        json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **Spec.model_json_schema()}, indent=2)
        + "\n"
    )
