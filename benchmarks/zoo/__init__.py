"""Trains tiny models of public libraries, serves each, and compares its answers with the library's own.

Each module of `libraries` holds the models of one library. See `case.py` for what it gives.
"""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.common import ROOT, Figure
from benchmarks.zoo import libraries
from benchmarks.zoo.case import Outcome, Verdict, read_verdicts

# This names a folder of the libraries in requirements.txt, which the test environment lacks.
LIBRARIES_VARIABLE = "GEN_ENSEMBLE_ZOO_LIBRARIES"
LIBRARIES = [module.name for module in pkgutil.iter_modules(libraries.__path__) if not module.name.startswith("_")]
_LEAST_EQUAL = 44
_LONGEST_DETAIL = 200


def run(scratch: Path) -> Iterator[Figure]:
    verdicts = tabulate(LIBRARIES, scratch)
    outcomes = [verdict.outcome for verdict in verdicts]
    yield Figure("Models that equal their library", outcomes.count(Outcome.EQUAL), at_least=_LEAST_EQUAL)
    yield Figure("Models with a wrong answer", outcomes.count(Outcome.WRONG), at_most=0)
    yield Figure("Models that are refused", outcomes.count(Outcome.REFUSED))
    yield Figure("Models that crash", outcomes.count(Outcome.CRASHED), at_most=0)
    yield Figure("Libraries that are missing", outcomes.count(Outcome.MISSING), at_most=0)


def tabulate(choices: Sequence[str], scratch: Path) -> list[Verdict]:
    """Prints a Markdown row for each model. A choice is `LIBRARY`, or `LIBRARY:MODEL,MODEL`."""
    print("| Library | Model | Served from | Result | Largest difference | Unknown id |\n|---|---|---|---|---|---|")
    verdicts = []
    for choice in choices:
        library, _, models = choice.partition(":")
        for verdict in _try_library(library, models.split(",") if models else [], scratch / library):
            print(_row(verdict), flush=True)
            verdicts.append(verdict)
    print()
    return verdicts


def _try_library(library: str, models: list[str], folder: Path) -> list[Verdict]:
    """Trains in one process and serves in another, which lacks the extra libraries as a server would."""
    folder.mkdir(parents=True)
    own_paths = [ROOT, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    extra_paths = filter(None, [os.environ.get(LIBRARIES_VARIABLE)])
    _run_stage("train", [folder, library, *models], [*own_paths, *extra_paths], folder)
    _run_stage("check", [folder], own_paths, folder)
    return read_verdicts(folder)


def _run_stage(stage: str, arguments: list[Path | str], paths: list[Path | str], folder: Path) -> None:
    """What the libraries print goes to a log. A stage that dies leaves verdicts that say so."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    command = [sys.executable, "-m", f"{__name__}.{stage}", *map(str, arguments)]
    with (folder / f"{stage}.log").open("w") as log:
        subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, check=False)


def _row(verdict: Verdict) -> str:
    detail = " ".join(verdict.detail.split())[:_LONGEST_DETAIL].replace("|", "\\|")
    result = f"{verdict.outcome.value} ({detail})" if detail else verdict.outcome.value
    difference = "" if verdict.difference is None else f"{verdict.difference:.0e}"
    return f"| {verdict.library} | {verdict.model} | {verdict.route} | {result} | {difference} | {verdict.unknown} |"
