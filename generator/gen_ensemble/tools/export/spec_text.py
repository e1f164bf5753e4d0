"""The text of an exported spec, in which the user's edits outlive the next export."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from gen_ensemble.errors import Error, listing

_REMEDY = "Export into another folder and carry your edits over, or delete this file to lose them."


def spec_text(sections: Mapping[str, Any]) -> str:
    """Writes each innermost list or mapping on one line, but the top-level keys below each other."""
    return "".join(_section_text(key, value) for key, value in sections.items())


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def serialize(self, node: Any) -> None:
        for outer in (node, *(value for _, value in node.value if isinstance(value, yaml.MappingNode))):
            outer.flow_style = False
        super().serialize(node)


def _section_text(key: str, value: Any) -> str:
    return yaml.dump(
        {key: value}, None, _Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120
    )


def keep_edits(spec: Path, exported: str, new: str) -> str:
    """Returns the text of `spec`, with the top-level keys that differ between its `exported` text and the `new`."""
    try:
        text = spec.read_text(encoding="utf-8")
        if text == exported:
            return new
        before, edited, after = (dict(yaml.safe_load(document)) for document in (exported, text, new))
        changed = [key for key in {**before, **after} if after.get(key) not in (before.get(key), edited.get(key))]
        if clashing := [key for key in changed if edited.get(key) != before.get(key)]:
            raise Error(f"you edited {listing(clashing)}, which this export would change", _REMEDY, where=spec)
        for key in changed:
            text = _replaced(text, key, _section_text(key, after[key]) if key in after else "")
        wanted = {key: value for key, value in edited.items() if key not in changed}
        if yaml.safe_load(text) == wanted | {key: after[key] for key in changed if key in after}:
            return text
    except (yaml.YAMLError, ValueError, TypeError):
        pass
    raise Error("it was edited, and is no longer a spec that export can update", _REMEDY, where=spec)


def _replaced(text: str, key: str, section: str) -> str:
    """Returns the text with `section` in place of the lines of a top-level key, or else at its end."""
    lines = f"{text.rstrip()}\n".splitlines(keepends=True)
    document: Any = yaml.compose(text, yaml.SafeLoader)
    keys = [node for node, _ in document.value]
    start = next((node.start_mark.line for node in keys if node.value == key), len(lines))
    end = min((node.start_mark.line for node in keys if node.start_mark.line > start), default=len(lines))
    # Comments and blank lines at the end belong to the next key.
    while end > start and lines[end - 1].lstrip()[:1] in ("", "#"):
        end -= 1
    return "".join([*lines[:start], section, *lines[end:]])
