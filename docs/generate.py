"""Fills in the parts of the manual that come from the code. Run it after changing a key, a command or an operator."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import gen_ensemble.frontends.nvtabular.ops  # noqa: F401  (registers the operators)
from gen_ensemble.cli.main import app
from gen_ensemble.codegen.expressions.functions import FUNCTIONS
from gen_ensemble.frontends.nvtabular.registry import OPERATORS
from gen_ensemble.spec.schema import json_schema

DOCS = Path(__file__).parent
# Their keys are those of another section.
ALIKE = ("serving.workflow", "serving.top_k", "retrieve.sources.NAME.model", "retrieve.sources.NAME.item_model")


def operators() -> str:
    names = defaultdict(list)
    for name, operator in sorted(OPERATORS.items()):
        names[operator.summary].append(name)
    rows = (f"| {', '.join(group)} | {summary} |" for summary, group in names.items())
    return "\n".join(["| Operator | What is served |", "|---|---|", *rows])


def functions() -> str:
    return ", ".join(f"`{name}`" for name in FUNCTIONS) + "."


def _cell(text: str) -> str:
    """Returns text that fits in one cell of a Markdown table."""
    # MkDocs and GitHub disagree on how to escape a bar between backticks, but both read an entity.
    text = re.sub(r"`([^`]*)`", lambda code: f"<code>{code[1]}</code>" if "|" in code[1] else code[0], text)
    return " ".join(text.replace("|", "&#124;").split())


def _keys(properties: dict[str, Any], definitions: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, key in properties.items():
        options = key.get("anyOf", [key])
        named = [one["additionalProperties"] for one in options if isinstance(one.get("additionalProperties"), dict)]
        inner = [(one, "") for one in options] + [
            (one, "NAME.") for value in named for one in value.get("anyOf", [value])
        ]
        sections = [(definitions[one["$ref"].rpartition("/")[2]], part) for one, part in inner if "$ref" in one]
        choices = [f"`{value}`" for one in options for value in one.get("enum", [])]
        default = "" if key.get("default") in (None, [], {}) or sections else f"`{json.dumps(key['default'])}`"
        values = f" One of {', '.join(choices)}." if choices and name != "slot_size_array" else ""
        meaning = _cell(key["description"] + values)
        yield f"| `{prefix}{name}` | {default if 'default' in key else 'required'} | {meaning} |"
        for section, part in sections if prefix + name not in ALIKE else ():
            yield from _keys(section["properties"], definitions, f"{prefix}{name}.{part}")


def spec() -> str:
    """Lists the plain keys in one table, and then each section's keys under a heading of its own."""
    schema = json.loads(json_schema())
    tables: dict[str, list[str]] = {"Top-level keys": []}
    for name, key in schema["properties"].items():
        rows = list(_keys({name: key}, schema["$defs"], ""))
        tables.setdefault(name if len(rows) > 1 else "Top-level keys", []).extend(rows)
    return "\n\n".join(
        "\n".join([f"## {heading}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows])
        for heading, rows in tables.items()
    )


def commands(command: Any = None, name: str = "gen-ensemble") -> str:
    command = command or typer.main.get_command(app)
    labels = (
        (one.metavar if one.param_type_name == "argument" else ", ".join(one.opts), one) for one in command.params
    )
    rows = [f"| `{label or one.name.upper()}` | {one.help or ''} |" for label, one in labels]
    own = [
        f"## {name}",
        "",
        command.help or "",
        *(["", "| Argument | Meaning |", "|---|---|", *rows] if rows else []),
        "",
    ]
    return "\n".join(
        [*own, *(commands(inner, f"{name} {word}") for word, inner in getattr(command, "commands", {}).items())]
    )


def filled(text: str) -> str:
    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"

    def fill(part: re.Match[str]) -> str:
        # Without the blank lines, MkDocs would take the closing comment for a row of the table.
        return f"{part[1]}\n{globals()[part[2]]().strip()}\n\n{part[3]}"

    return re.sub(pattern, fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
