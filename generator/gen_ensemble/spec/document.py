"""YAML text to plain values, with the line of every key."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from gen_ensemble.errors import Key, Problem, SpecError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 50_000


@dataclass
class Document:
    path: Path
    values: dict[Any, Any] = field(default_factory=dict)
    locations: dict[Key, str] = field(default_factory=dict)
    repeated: list[Problem] = field(default_factory=list)

    def locate(self, problem: Problem) -> Problem:
        """Points at the problem's key, or at the nearest enclosing one that was written."""
        if problem.where or not problem.key:
            return problem
        prefixes = (problem.key[:length] for length in range(len(problem.key), 0, -1))
        where = next((self.locations[key] for key in prefixes if key in self.locations), f"{self.path}:1")
        return replace(problem, where=where)

    def put(self, key: tuple[str, ...], value: object, flag: str) -> None:
        """Sets a value from the command line."""
        section = self.values
        for depth, part in enumerate(key[:-1], 1):
            inner = section.get(part)
            if not isinstance(inner, dict | None):
                raise SpecError(f"{part} is not a section, so it has no keys to set", where=flag)
            # Copied, because an alias may share this mapping with another key.
            section[part] = dict(inner or {})
            section = section[part]
            self.locations.setdefault(key[:depth], flag)
        section[key[-1]] = value
        self.locations = {old: location for old, location in self.locations.items() if old[: len(key)] != key}
        self.locations[key] = flag

    def override(self, assignment: str) -> None:
        dotted, equals, text = assignment.partition("=")
        key = tuple(dotted.strip().split("."))
        if not equals or not all(key):
            raise SpecError("expected KEY=VALUE", "For example: --set top_k.k=20", where=f"--set {assignment}")
        flag = f"--set {dotted}"
        self.put(key, _parse(text, Document(Path(flag))), flag)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot read the spec: {error.strerror}", where=path) from error
    if len(data) > MAX_BYTES:
        raise SpecError("the spec is larger than 1 MB", "Check that this is the right file.", where=path)
    document = Document(path)
    document.values = _parse(data, document)
    if not isinstance(document.values, dict):
        raise SpecError("a spec is a mapping of keys", "Give `name`, and `workflow` or `model`.", where=f"{path}:1")
    return document


class _Loader(yaml.SafeLoader):
    """Stops at the limits while parsing, before a runaway file has cost anything."""

    depth = 0
    composed = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.composed += 1
        _check_limits(self.depth, self.composed, self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError) as error:  # such as the date 2024-13-45
            problem = f"cannot read this value as {node.tag.rpartition(':')[2]}; quote it if it is text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error


def _check_limits(depth: int, values: int, mark: Any) -> None:
    if depth > MAX_DEPTH:
        raise yaml.MarkedYAMLError(problem=f"it is nested more than {MAX_DEPTH} deep", problem_mark=mark)
    if values > MAX_VALUES:
        problem = f"it has more than {MAX_VALUES:,} values, counting every use of an alias"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _parse(data: bytes | str, document: Document) -> Any:
    try:
        loader = _Loader(data)
        node = loader.get_single_node()
        if node is None:
            return None
        _note_lines(node, document)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        remedy = "Indent with spaces, and quote text that starts with `*` or contains `{`, `: ` or `#`."
        raise SpecError(
            f"not usable as YAML: {cause}", remedy if error.context else "", where=f"{document.path}:{line}"
        ) from error
    except yaml.reader.ReaderError as error:
        cause = f"not UTF-8 text: {error.reason} at offset {error.position}"
        raise SpecError(cause, "Save the file as UTF-8.", where=document.path) from error


def _note_lines(root: yaml.Node, document: Document) -> None:
    """Walks the tree with its aliases expanded, which also bounds the work of every later reader."""
    pending: list[tuple[Key, yaml.Node]] = [((), root)]
    visited = 0
    while pending:
        key, node = pending.pop()
        visited += 1
        _check_limits(len(key), visited + len(pending), node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                document.locations[(*key, index)] = f"{document.path}:{item.start_mark.line + 1}"
                pending.append(((*key, index), item))
        elif isinstance(node, yaml.MappingNode):
            first_lines: dict[str, int] = {}
            for name, item in node.value:
                line = name.start_mark.line + 1
                if not isinstance(name, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(problem="a key must be text", problem_mark=name.start_mark)
                inner = (*key, name.value)
                where = f"{document.path}:{line}"
                if name.value in first_lines:
                    cause = f"this key is repeated; it is also on line {first_lines[name.value]}"
                    document.repeated.append(Problem(cause, "Keep one of them.", where, inner))
                first_lines.setdefault(name.value, line)
                document.locations[inner] = where
                pending.append((inner, item))
