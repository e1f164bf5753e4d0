"""The manual builds as a site."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT


def test_the_site_builds_strictly_and_loads_nothing_from_other_hosts(tmp_path):
    """A strict build fails on a broken link or anchor, and on a page that the nav lacks."""
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr

    pages = list(tmp_path.rglob("*.html"))
    assert tmp_path / "tutorials/start.html" in pages
    for page in pages:
        assert not re.findall(r'<(?:script|link|img)\b[^>]*="(?:https?:)?//[^>]*', page.read_text()), page.name
