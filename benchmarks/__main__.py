"""Measure gen-ensemble against its speed targets. Exits with 1 if one is missed."""

import argparse
import importlib
import sys
import tempfile
import warnings
from pathlib import Path

NAMES = (
    "serving",
    "in_process",
    "sessions",
    "fused",
    "vocabularies",
    "tables",
    "live",
    "embeddings",
    "topk",
    "search",
    "recommender",
    "trees",
    "startup",
    "batch",
    "soak",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}. Default: all.")
names = parser.parse_args().names or NAMES
if not set(names) <= set(NAMES):
    parser.error(f"choose from {', '.join(NAMES)}")
warnings.simplefilter("ignore")
missed = False
for name in names:
    print(f"\n## {name}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for figure in importlib.import_module(f"benchmarks.{name}").run(Path(scratch)):
            print(figure, flush=True)
            missed |= not figure.met
sys.exit(int(missed))
