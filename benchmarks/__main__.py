"""Measure gen-ensemble against its speed targets. Exits with 1 if one is missed."""

import argparse
import importlib
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.common import onnx_is_native

THROUGH_TRITON = (
    *("throughput", "recommender", "features", "gateway", "serving", "sessions"),
    *("fused", "vocabularies", "tables", "live", "soak"),
)
WITHOUT_TRITON = ("in_process", "embeddings", "topk", "search", "trees", "startup", "batch", "zoo")
NAMES = THROUGH_TRITON + WITHOUT_TRITON

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}. Default: all.")
names = parser.parse_args().names or NAMES
if not set(names) <= set(NAMES):
    parser.error(f"choose from {', '.join(NAMES)}")
warnings.simplefilter("ignore")
backend = "its native `onnxruntime` backend" if onnx_is_native() else "our runners, not its native backends"
missed = False
for name in names:
    setting = f"Through Triton, on {backend}." if name in THROUGH_TRITON else "Without Triton."
    print(f"\n## {name}\n\n{setting}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for figure in importlib.import_module(f"benchmarks.{name}").run(Path(scratch)):
            print(figure, flush=True)
            missed |= not figure.met
sys.exit(int(missed))
