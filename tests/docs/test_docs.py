"""The manual is current, and its commands print what it shows."""

import re
import shutil

import pytest
import yaml

from docs.generate import DOCS, filled
from tests.docs.pages import Step, run_steps, shows, steps_of
from tests.support import ROOT, cli, free_port

PAGES = sorted(DOCS.rglob("*.md"))
# This page needs ratings, so test_movielens.py runs it.
MOVIELENS = DOCS / "tutorials/movielens.md"
PAGES_WITH_COMMANDS = [
    page for page in (ROOT / "README.md", *PAGES) if page != MOVIELENS and steps_of(page.read_text())
]


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_generated_parts_are_current(page):
    assert filled(page.read_text()) == page.read_text(), "run: python docs/generate.py"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """What a checkout has after the quick start."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "spec.yaml", folder)
    cli("build", folder / "spec.yaml").passes()
    return folder


@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS, ids=page_id)
def test_commands_print_what_the_page_shows(tmp_path, checkout, page):
    text = page.read_text()
    folder = tmp_path / "work"
    if "empty folder" in text:
        folder.mkdir()
    else:
        shutil.copytree(checkout, folder)

    steps = steps_of(text)
    for step, output in zip(steps, run_steps(steps, folder), strict=True):
        if step.shown_output:
            assert shows(step.shown_output, output), f"{step.script}\nprinted:\n{output}"


def test_every_tutorial_shows_output():
    for page in DOCS.glob("tutorials/*.md"):
        assert any(step.shown_output for step in steps_of(page.read_text())), page.name


@pytest.mark.thorough
@pytest.mark.parametrize(("example", "name"), [("next-item", "next_item"), ("ranking", "ranker")])
def test_the_first_tutorial_works_for_other_examples(tmp_path, example, name):
    text = (DOCS / "tutorials/start.md").read_text().replace("criteo", example).replace("deepfm", name)
    (tmp_path / "work").mkdir()
    reply = run_steps(steps_of(text), tmp_path / "work")[-1]
    assert '"name":"item_ids"' in reply


def test_an_ellipsis_does_not_hide_a_difference():
    assert shows("auc 0.76…\n", "note\nauc 0.7639\nrows 200\n")
    assert not shows("auc 0.76…\n", "auc 0.7539\n")
    assert not shows("auc 0.76\n", "auc 0.7639\n")
    assert not shows("auc …200\n", "auc 0.7639\nrows 200\n")


def test_the_readme_shows_the_real_spec_and_its_answer():
    readme = (ROOT / "README.md").read_text()
    shown_spec = re.search(r"```yaml\n(.*?)```", readme, re.DOTALL)[1]
    assert yaml.safe_load(shown_spec) == yaml.safe_load((ROOT / "spec.yaml").read_text())

    shown_answer = re.search(r"```text\n(.*?)```", readme, re.DOTALL)[1]
    assert shows(shown_answer, cli("predict", ROOT / "model_repository", ROOT / "examples/criteo/rows.parquet").out)
    assert cli("inspect", ROOT / "model_repository", "--mermaid").out in readme


def test_the_readmes_first_look_serves_the_page(tmp_path):
    readme = (ROOT / "README.md").read_text()
    commands = re.search(r"```sh\npip install '.\[gateway,torch\]'\n(.*?)\n```", readme, re.DOTALL)
    assert commands[0] in (DOCS / "guides/explore.md").read_text()
    port = free_port()
    curl = f"curl -sf --noproxy '*' --retry 60 --retry-connrefused --retry-delay 1 http://127.0.0.1:{port}"
    script = f"{commands[1]} --port {port} &\n{curl}/explore/pipelines/shop -d '{{\"user_id\": 1001}}'\nkill %%\n"
    (tmp_path / "work").mkdir()
    assert '"id":"SKU-0126"' in run_steps([Step(script)], tmp_path / "work")[0]


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *PAGES, *ROOT.glob("examples/*/README.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
