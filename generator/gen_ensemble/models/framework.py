"""What a framework tells the rest of gen-ensemble.

Reading any spec imports every framework's definition, so each imports its libraries only inside its functions.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from gen_ensemble.errors import Key, Problem
from gen_ensemble.sections import ModelInputs, Section, Text

if TYPE_CHECKING:
    from gen_ensemble.codegen.model_interface import Connected, Context
    from gen_ensemble.data.storage import Entry, Location


# The keys of every model. Any that a framework adds needs a default, since the other frameworks leave it out.
class ModelKeys(Section):
    path: Text
    """The model's file or folder."""
    runtime: Literal["native", "onnx"] = "native"
    """The framework's own Triton backend, or a conversion to ONNX."""


# The keys of a model that `wiring.wire` connects.
class TensorKeys(ModelKeys):
    inputs: ModelInputs = {}
    """Which columns feed a tensor, where its name is not a column's."""
    rows_interact: bool = False
    """The rows of a request are meant to affect each other's scores, so requests are never merged or split."""


Keys = TypeVar("Keys", bound=ModelKeys)


@dataclass(frozen=True)
class Signs:
    """How `init` knows a model's path."""

    # A file's endings, and globs for what a folder holds.
    suffixes: tuple[str, ...] = ()
    contents: tuple[str, ...] = ()
    # A look inside, where other files end the same.
    confirm: Callable[[Path], bool] = lambda path: True

    def match(self, path: Path) -> bool:
        if path.is_dir():
            return any(any(path.glob(pattern)) for pattern in self.contents) and self.confirm(path)
        return path.suffix in self.suffixes and self.confirm(path)


@dataclass(frozen=True)
class Drafting:
    """What `init` knows when it drafts a model's keys."""

    path: Path
    has_workflow: bool
    # The workflow's outputs: those with a vocabulary, and the other floats.
    categorical: Sequence[str]
    continuous: Sequence[str]
    # The answer to `--slot-sizes`, for which it may prompt.
    slot_sizes: Callable[[], str]


@dataclass(frozen=True)
class Download:
    """A model at a URL, and the path in an empty folder at which it must arrive."""

    source: Location
    # What lies below a folder. A file has one entry, with the empty name.
    files: Mapping[str, Entry]
    path: Path

    @property
    def is_file(self) -> bool:
        return "" in self.files


@dataclass(frozen=True)
class Framework(Generic[Keys]):
    """Its errors name keys as `("model", ...)`, wherever the model stands in the spec. `placed` corrects that."""

    # The value of `model.framework`.
    name: str
    keys: type[Keys]
    connect: Callable[[Context, Keys], Connected]
    # From the section's raw values, which may have any type, and whether there is a workflow.
    rules: Callable[[Mapping[Any, Any], bool], Iterable[Problem]] = lambda values, has_workflow: ()
    # What a search of a folder takes for a model, and what else is one when the user names it.
    found_by: Signs = Signs()
    named_by: Signs = Signs()
    # What messages call a model that is a folder.
    folder: str = ""
    # The lines that `init` writes after `framework` and `path`, and the Triton backend that serves that draft.
    draft: Callable[[Drafting], list[str]] = lambda drafting: []
    drafted_backend: str = "onnxruntime"
    # For `init`: the names of a model's inputs, as far as its file readily tells. The build reports a bad file.
    reads: Callable[[Path], Iterable[str]] = lambda path: ()
    # Those of gen-ensemble's extras that a build needs.
    extras: tuple[str, ...] = ()
    # Where a model is more or less than all that its URL names.
    download: Callable[[Download, Keys], None] | None = None

    def own_keys(self, model: ModelKeys) -> Keys:
        """Its part of a validated section, which has the keys of all frameworks."""
        values = {name: value for name, value in model if name in self.keys.model_fields}
        return self.keys.model_construct(model.model_fields_set & set(values), **values)


def placed(problem: Problem, place: Key) -> Problem:
    """A framework's problem, for a model that stands at this key."""
    if problem.key[:1] != ("model",):
        return problem
    return replace(problem, key=(*place, *problem.key[1:]))


def quoted(value: object) -> str:
    """For a draft. JSON is YAML, and keeps every name as text."""
    return json.dumps(value, ensure_ascii=False)
