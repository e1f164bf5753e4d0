"""The manual is current, and its commands work."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate import DOCS, filled
from tests.support import ROOT, cli


@pytest.mark.parametrize("page", sorted(DOCS.rglob("*.md")), ids=lambda page: page.name)
def test_generated_parts_are_current(page):
    assert filled(page.read_text()) == page.read_text(), "run: python docs/generate.py"


# These need a cloud, a Docker engine or a package index, or are the test and benchmark commands themselves.
ELSEWHERE = re.compile(r"gcloud|gs://|deploy vertex|docker |pip install|scripts/|-m benchmarks|googleapis")
BLOCKS = [
    (page.name, block)
    for page in (ROOT / "README.md", *sorted(DOCS.rglob("*.md")))
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    if not ELSEWHERE.search(block)
]
BLOCKS += [
    (name, block.replace("criteo", name))
    for _, block in BLOCKS
    if "--example criteo" in block
    for name in ("next-item", "ranking")
]


@pytest.mark.parametrize(("page", "block"), BLOCKS, ids=[page for page, _ in BLOCKS])
def test_commands_run(tmp_path, page, block):
    if "--example" not in block:
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
        shutil.copy(ROOT / "spec.yaml", tmp_path)
        cli("build", tmp_path / "spec.yaml").passes()
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with subprocess.Popen(
        ["bash", "-ec", block + "wait"], cwd=tmp_path, env=environment, start_new_session=True
    ) as shell:
        if shell.wait() != 0:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0


def test_the_readme_shows_real_output():
    readme = (ROOT / "README.md").read_text()
    assert cli("inspect", ROOT / "model_repository", "--mermaid").out in readme
    answer = cli("predict", ROOT / "model_repository", ROOT / "examples/criteo/rows.parquet").out
    assert re.search(r'"row_index": \[.*?\]', answer)[0] in readme


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *DOCS.rglob("*.md"), *ROOT.glob("examples/*/README.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
