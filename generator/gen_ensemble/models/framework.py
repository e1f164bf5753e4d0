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


# These are the spec keys of every model. A key that a framework adds needs a default, since the others leave it out.
class ModelKeys(Section):
    path: Text
    """The model's file or folder."""
    runtime: Literal["native", "onnx"] = "native"
    """The framework's own Triton backend, or a conversion to ONNX."""


# These are the spec keys of a model that `wiring.wire` connects.
class TensorKeys(ModelKeys):
    inputs: ModelInputs = {}
    """Which columns feed a tensor, where its name is not a column's."""
    rows_interact: bool = False
    """The rows of a request are meant to affect each other's scores, so requests are never merged or split."""


Keys = TypeVar("Keys", bound=ModelKeys)


@dataclass(frozen=True)
class Signs:
    """The marks by which `init` recognises a file or a folder as a framework's model."""

    # The endings of a model that is a file.
    suffixes: tuple[str, ...] = ()
    # Globs for what a model that is a folder holds.
    contents: tuple[str, ...] = ()
    # This looks inside the path, for formats whose ending other files have too.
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
    # This returns the value of `--slot-sizes`, and may prompt the user for it.
    slot_sizes: Callable[[], str]


@dataclass(frozen=True)
class Download:
    """A model at a URL, and the path in an empty folder at which it must arrive."""

    source: Location
    # The files below the URL, by relative name. A single file has one entry, whose name is empty.
    files: Mapping[str, Entry]
    path: Path

    @property
    def is_file(self) -> bool:
        return "" in self.files


@dataclass(frozen=True)
class Framework(Generic[Keys]):
    """Everything that gen-ensemble knows about one kind of model. `registry.py` lists the instances.

    A framework's errors name keys as `("model", ...)`, wherever the model stands in the spec. `placed` corrects that.
    """

    # The value of `model.framework`.
    name: str
    keys: type[Keys]
    # This loads the model, and returns the step that serves it with the values that feed it.
    connect: Callable[[Context, Keys], Connected]
    # This checks the section's raw values, which may have any type. It is also told whether the spec has a workflow.
    rules: Callable[[Mapping[Any, Any], bool], Iterable[Problem]] = lambda values, has_workflow: ()
    # `init` takes a path for a model if it matches `found_by`, or if the user names it and it matches `named_by`.
    found_by: Signs = Signs()
    named_by: Signs = Signs()
    # What messages call a model that is a folder.
    folder: str = ""
    # The lines that `init` writes after `framework` and `path`, and the Triton backend that serves that draft.
    draft: Callable[[Drafting], list[str]] = lambda drafting: []
    drafted_backend: str = "onnxruntime"
    # This gives `init` the names of a model's inputs, as far as its file readily tells. The build reports a bad file.
    reads: Callable[[Path], Iterable[str]] = lambda path: ()
    # The extras of the gen-ensemble package that a build needs.
    extras: tuple[str, ...] = ()
    # This downloads a model that needs more or fewer files than its URL names.
    download: Callable[[Download, Keys], None] | None = None

    def own_keys(self, model: ModelKeys) -> Keys:
        """Return this framework's part of a validated section, which has the keys of all frameworks."""
        values = {name: value for name, value in model if name in self.keys.model_fields}
        return self.keys.model_construct(model.model_fields_set & set(values), **values)


def placed(problem: Problem, spec_path: Key) -> Problem:
    """Return a framework's problem with its leading key `model` replaced by the model's real path in the spec."""
    if problem.key[:1] != ("model",):
        return problem
    return replace(problem, key=(*spec_path, *problem.key[1:]))


def quoted(value: object) -> str:
    """Return a value as YAML for a drafted spec. JSON is valid YAML, and its quotes keep every name as text."""
    return json.dumps(value, ensure_ascii=False)
