"""Fills in the parts of the manual that come from the code. Run it after changing an operator."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

import gen_ensemble.workflow.ops  # noqa: F401  (registers the operators)
from gen_ensemble.workflow.expressions.functions import FUNCTIONS
from gen_ensemble.workflow.registry import OPERATORS

DOCS = Path(__file__).parent


def operators() -> str:
    names = defaultdict(list)
    for name, operator in sorted(OPERATORS.items()):
        names[operator.summary].append(name)
    rows = (f"| {', '.join(group)} | {summary} |" for summary, group in names.items())
    return "\n".join(["| Operator | What is served |", "|---|---|", *rows])


def functions() -> str:
    return ", ".join(f"`{name}`" for name in FUNCTIONS) + "."


def filled(text: str) -> str:
    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda part: f"{part[1]}{globals()[part[2]]()}\n{part[3]}", text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
