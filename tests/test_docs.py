import pytest

from docs.generate import DOCS, filled


@pytest.mark.parametrize("page", sorted(DOCS.glob("*.md")), ids=lambda page: page.name)
def test_generated_parts_are_current(page):
    assert filled(page.read_text()) == page.read_text(), "run: python docs/generate.py"
