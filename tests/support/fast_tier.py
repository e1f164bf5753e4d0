"""`pytest --fast` runs the tests that need no framework and no server.

Nobody lists those tests. A module or a test is skipped at the moment that it asks for a framework or a server, so a new
test joins the fast tier, or stays out of it, by what it does. Child processes are not watched: a test that needs a
framework only in one is marked `slow`.
"""

import sys
from pathlib import Path

import pytest

_FRAMEWORKS = {
    "catboost",
    "dask",
    "distributed",
    "faiss",
    "implicit",
    "keras",
    "lightgbm",
    "matplotlib",
    "merlin",
    "nvtabular",
    "tensorflow",
    "tf2onnx",
    "torch",
    "xgboost",
}
# The first holds Triton, and the others are the clients of a container engine and of Vertex AI.
_SERVER_PACKAGES = {"pytriton", "docker", "google.cloud.aiplatform_v1"}
# A command with one of these words starts a server, or downloads one. A shell script could do either.
_SERVER_COMMANDS = {"bash", "serve", "setup-feast", "setup-kubernetes"}


class _SkipOnImport:
    """An import finder. Python asks it first, whether or not the package is installed."""

    def find_spec(self, name, path, target=None):
        if name in _FRAMEWORKS or name in _SERVER_PACKAGES:
            pytest.skip(f"needs {name}", allow_module_level=True)


class _FastModule(pytest.Module):
    """A test module that is skipped if it imports a library which only the whole environment has."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name.split(".")[0] not in ("gen_ensemble", "tests"):
                pytest.skip(f"needs {cause.name}", allow_module_level=True)
            raise


def _skip_on_server_command(event, arguments):
    if event != "subprocess.Popen":
        return
    for word in arguments[1]:
        if (name := Path(str(word)).name) in _SERVER_COMMANDS:
            pytest.skip(f"runs {name}")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run only the tests that need no framework and no server")


def pytest_configure(config):
    if config.getoption("fast"):
        sys.meta_path.insert(0, _SkipOnImport())
        sys.addaudithook(_skip_on_server_command)


def pytest_pycollect_makemodule(module_path, parent):
    return _FastModule.from_parent(parent, path=module_path) if parent.config.getoption("fast") else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if not item.config.getoption("fast"):
        return
    for marker in ("server", "slow"):
        if item.get_closest_marker(marker):
            pytest.skip(f"is marked {marker}")
