"""Try some libraries of the zoo. Exits with 1 unless every model equals its library."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.zoo import LIBRARIES, tabulate
from benchmarks.zoo.case import Outcome

parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
parser.add_argument("choices", nargs="+", metavar="LIBRARY[:MODEL,...]", help=f"any of: {', '.join(LIBRARIES)}")
parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder, in which to leave the specs and logs")
arguments = parser.parse_args()
chosen = [choice.partition(":")[0] for choice in arguments.choices]
if not set(chosen) <= set(LIBRARIES) or len(set(chosen)) < len(chosen):
    parser.error(f"choose from {', '.join(LIBRARIES)}, and name each once")
if arguments.keep and arguments.keep.exists():
    parser.error(f"{arguments.keep} exists already")
with tempfile.TemporaryDirectory() as scratch:
    verdicts = tabulate(arguments.choices, (arguments.keep or Path(scratch)).resolve())
sys.exit(int(any(verdict.outcome != Outcome.EQUAL for verdict in verdicts)))
