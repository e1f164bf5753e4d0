"""What a page consists of, and how it is written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from gen_ensemble import extras
from gen_ensemble.data.writers import writing
from gen_ensemble.deploy.wheel import TEMPLATES
from gen_ensemble.errors import SpecError
from gen_ensemble.tools.pages.plots import Plot
from gen_ensemble.tools.tables import Table


@dataclass(frozen=True)
class PageSection:
    title: str
    paragraphs: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class Page:
    title: str
    # What was measured, such as the build and the input.
    subjects: Mapping[str, str]
    headline: str
    failures: Sequence[str]
    sections: Sequence[PageSection]


def prepare_page(path: Path, others: Iterable[str | Path]) -> None:
    """Finds out before the work, rather than after it, whether a page can be made."""
    extras.locate("matplotlib", "html")
    if path.is_dir():
        raise SpecError("this is a folder", f"Name a file, such as {path / 'report.html'}.", where="--html")
    if any(Path(name).resolve() == path.resolve() for name in others):
        raise SpecError("this would replace the input or the rejects", "Choose another name.", where="--html")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def write_page(path: Path, page: Page) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
    )
    text = environment.get_template("report.html.j2").render(page=page)
    with writing(path):
        path.write_text(text, "utf-8", errors="backslashreplace")
