"""Tests touch loopback only, and in CI the whole suite never skips."""

import gc
import importlib.metadata
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

from gen_ensemble.models.tensorflow import child

pytest_plugins = ["tests.support.fakes.cloud", "tests.support.fast_tier"]

os.environ["NO_GCE_CHECK"] = "true"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
os.environ.pop("GEN_ENSEMBLE_CONTROL_TOKEN", None)
# A test whose Triton polls the published folder says so with --poll-seconds.
os.environ["GEN_ENSEMBLE_POLL_SECONDS"] = "0"
# Each instance of a step is a process to start. The tests of instances choose their own number.
os.environ["GEN_ENSEMBLE_CORES"] = "1"
# Idle threads of OpenMP and OpenBLAS would spin, on the core that the other worker needs.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4", KMP_BLOCKTIME="0")
# TensorFlow, PyTorch and NVTabular hold a million objects, which each full collection would search.
gc.set_threshold(50_000)
_CASES = Path(__file__).resolve().parent / "cases"
# The files that take longest, which start first so that no worker is left alone with one at the end.
_LONGEST = """
    published merlin_models containers keras docs pytorch_lists live follower publish_serving tensorflow functions batch
    tensorflow_operations retrieval_rules output tables trees ranking_rules pytorch formats verify retrieve
"""
_LOOPBACK = (None, "", "localhost", "127.0.0.1", "::1")


def _only_loopback(event, arguments):
    host = None
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    if (host.decode() if isinstance(host, bytes) else host) not in _LOOPBACK:
        raise RuntimeError(f"a test tried to reach {host}")


sys.addaudithook(_only_loopback)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.config.getoption("fast"):
        report.outcome = "failed"
    return report


def _thin_out(items):
    """Marks the cases that `ci_cases` leaves to a thorough run."""
    for _, group in itertools.groupby(sorted(items, key=_test_of), _test_of):
        cases = list(group)
        if marker := cases[0].get_closest_marker("ci_cases"):
            (count,) = marker.args
            kept = cases[:count] if count > 0 else cases[count:]
            for case in cases:
                if case not in kept:
                    case.add_marker("thorough")
                elif kept.index(case) >= marker.kwargs.get("older", len(kept)):
                    case.add_marker("newest")


def _test_of(item):
    return item.nodeid.partition("[")[0]


# It must come before `-m` reads the markers.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not os.environ.get("GEN_ENSEMBLE_THOROUGH"):
        _thin_out(items)
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    places = {f"test_{name}": place for place, name in enumerate(_LONGEST.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _each_case_converted_once(tmp_path_factory):
    """A conversion starts TensorFlow anew. Each build still holds the result against the SavedModel."""
    run, converted = child.run, {}

    def remembering(module, *arguments):
        if module != "convert" or not arguments[0].resolve().is_relative_to(_CASES):
            run(module, *arguments)
            return
        source, signature, target = arguments
        if (key := (source.resolve(), signature)) not in converted:
            run(module, *arguments)
            converted[key] = shutil.copy(target, tmp_path_factory.mktemp("converted"))
        shutil.copy(converted[key], target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(child, "run", remembering)
        yield


@pytest.fixture(scope="session")
def tool():
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not installed")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"ONNX Runtime {importlib.metadata.version('onnxruntime')}")
