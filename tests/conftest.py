"""Tests touch loopback only, and in CI they never skip."""

import importlib.metadata
import os
import shutil
import sys

import pytest

os.environ["NO_GCE_CHECK"] = "true"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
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
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def tool():
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not installed")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"ONNX Runtime {importlib.metadata.version('onnxruntime')}")
