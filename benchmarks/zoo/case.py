"""What a library's module gives for each model, and the verdict on it."""

import enum
import pickle
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import yaml

import gen_ensemble


@dataclass(frozen=True)
class Unknown:
    """Rows that each hold an id which training never saw. The server may refuse them."""

    rows: pd.DataFrame
    # What the library answers. If it has no notion of an unknown id this is None, and the server must refuse.
    answers: Any = None
    # What the table calls these answers.
    label: str = "as the library"


@dataclass(frozen=True)
class Case:
    """A trained model. It holds only plain data, since a process without the library reads it."""

    spec: Path
    route: Literal["own file", "export"]
    # Raw rows that `export` never saw.
    rows: pd.DataFrame
    # The library's answer for each row: a number, or an array or list of numbers or ids.
    answers: Any
    # There are none only if the model reads no id.
    unknown: Sequence[Unknown]
    # The outputs that, side by side, make up an answer. By default it is all of them, in the response's order.
    outputs: Sequence[str] = ()


def write_spec(folder: Path, **sections: Any) -> Path:
    """Writes the spec of a model that is served from the library's own file."""
    path = folder / "spec.yaml"
    path.write_text(yaml.safe_dump({"name": "model", **sections}, sort_keys=False))
    return path


class Outcome(enum.Enum):
    EQUAL = "equal"
    REFUSED = "refused"
    WRONG = "**WRONG**"
    CRASHED = "**crashed**"
    MISSING = "not installed"


@dataclass(frozen=True)
class Verdict:
    """It is saved before the work starts, so its defaults stand if the process dies."""

    library: str
    model: str
    # The model's own folder.
    folder: Path
    outcome: Outcome = Outcome.CRASHED
    detail: str = "the process died"
    route: str = ""
    difference: float | None = None
    unknown: str = ""
    case: Case | None = None

    def save(self) -> None:
        self.folder.with_suffix(".verdict").write_bytes(pickle.dumps(self))

    def stopped_by(self, error: Exception) -> "Verdict":
        """Tells a refusal, which gives its reason, from any other exception. The whole of it goes to the log."""
        traceback.print_exception(error)
        if isinstance(error, gen_ensemble.Error):
            return replace(self, outcome=Outcome.REFUSED, detail=error.problems[0].cause)
        return replace(self, outcome=Outcome.CRASHED, detail=f"{type(error).__name__}: {error}")


def read_verdicts(library_folder: Path) -> list[Verdict]:
    return [pickle.loads(path.read_bytes()) for path in sorted(library_folder.glob("*.verdict"))]
