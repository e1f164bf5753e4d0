"""Trains the models of one library, and saves a case for each. The arguments are FOLDER LIBRARY [MODEL]..."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.zoo.case import Outcome, Verdict


def train(folder: Path, library: str, chosen: list[str]) -> None:
    # The first model's verdict takes the place of this one.
    whole_library = Verdict(library, "all", folder / "00")
    whole_library.save()
    try:
        module = importlib.import_module(f"benchmarks.zoo.libraries.{library}")
    except ModuleNotFoundError as error:
        replace(whole_library, outcome=Outcome.MISSING, detail=str(error)).save()
        return
    except Exception as error:
        whole_library.stopped_by(error).save()
        return
    names = chosen or module.MODELS
    verdicts = [Verdict(module.LIBRARY, name, folder / f"{number:02}") for number, name in enumerate(names)]
    for verdict in verdicts:
        verdict.save()
    for verdict in verdicts:
        verdict.folder.mkdir()
        try:
            case = module.MODELS[verdict.model](verdict.folder)
            replace(verdict, case=case, route=case.route).save()
        except Exception as error:
            verdict.stopped_by(error).save()


if __name__ == "__main__":
    arguments = sys.argv[1:]
    # Some libraries read the command line.
    del sys.argv[1:]
    train(Path(arguments[0]), arguments[1], arguments[2:])
