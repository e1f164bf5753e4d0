"""Points the absolute paths of a Triton repository at another root, and changes no other byte.

It also runs in the container, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

# These always name a file that the model needs.
FILE_KEYS = ("config", "network_file", "dense_file", "sparse_files")
_LITERAL = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_CONFIG_TOKEN = re.compile(rf"#[^\n]*|\b(key|string_value)\s*:\s*({_LITERAL})|{_LITERAL}")
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?')


class Unmovable(Exception):
    pass


@dataclass(frozen=True)
class Mention:
    """A path in a config's parameters, or in a parameter server's file."""

    file: Path
    key: str
    path: str


def digest(values: dict[str, Any]) -> str:
    """Identifies a build, and shows whether its manifest was edited."""
    content = {name: value for name, value in values.items() if name != "digest"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def manifest_text(values: dict[str, Any]) -> bytes:
    sealed = {**values, "digest": digest(values)}
    return (json.dumps(sealed, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def _rewrite(file: Path, move: Callable[[Mention], str]) -> bytes:
    key = ""

    def moved(value: str) -> str:
        parts = value.split(",") if key == "sparse_files" and file.suffix != ".json" else [value]
        is_path = [part.startswith("/") or (key in FILE_KEYS and "/" in part and "{" not in part) for part in parts]
        return ",".join(move(Mention(file, key, part)) if yes else part for part, yes in zip(parts, is_path))

    def in_config(token: re.Match[str]) -> str:
        nonlocal key
        if token[1] is None:
            return token[0]
        value = os.fsdecode(codecs.escape_decode(os.fsencode(token[2][1:-1]))[0])
        if token[1] == "key":
            key = value
        new = value if token[1] == "key" else moved(value)
        return token[0] if new == value else token[0][: -len(token[2])] + json.dumps(new, ensure_ascii=False)

    def in_json(token: re.Match[str]) -> str:
        nonlocal key
        value = json.loads(token[1])
        if token[2]:
            key = value
        new = moved(value) if key in FILE_KEYS and not token[2] else value
        return token[0] if new == value else json.dumps(new, ensure_ascii=False)

    text = os.fsdecode(file.read_bytes())
    try:
        if file.suffix == ".json":
            json.loads(text)
        return os.fsencode(
            _JSON_TOKEN.sub(in_json, text) if file.suffix == ".json" else _CONFIG_TOKEN.sub(in_config, text)
        )
    except ValueError as error:
        raise Unmovable(f"{file}: cannot be parsed: {error}\n  Mend it first.") from error


def _files(repository: Path) -> list[Path]:
    patterns = ("ps.json", "*/ps.json", "*/*/ps.json", "*/config.pbtxt", "*/configs/*.pbtxt")
    return sorted(path for pattern in patterns for path in repository.glob(pattern))


def mentions(repository: Path) -> list[Mention]:
    found: list[Mention] = []

    def note(mention: Mention) -> str:
        found.append(mention)
        return mention.path

    for file in _files(repository):
        _rewrite(file, note)
    return found


def split(repository: Path, path: str) -> tuple[str, str] | None:
    """Returns a path as (root, the longest tail that exists in one of the repository's models)."""
    parts = path.rstrip("/").split("/")
    for start in range(len(parts) - 1):
        tail = [part for part in parts[start:] if part not in ("", ".")]
        if parts[start] not in ("", ".") and ".." not in tail and os.path.exists(repository.joinpath(*tail)):
            slash = "/" if path.endswith("/") else ""
            return "/".join(parts[:start]), "/".join(tail) + slash
    return None


def _tails(repository: Path, found: list[Mention], known_root: str | None) -> dict[Mention, str]:
    splits = {mention: split(repository, mention.path) for mention in found}
    roots = {pair[0] for pair in splits.values() if pair} | {known_root}
    tails = {}
    lost = []
    for mention, pair in splits.items():
        path = mention.path
        under = [root for root in roots if root and (path + "/").startswith(root + "/")]
        if pair:
            tails[mention] = "/" + pair[1]
        elif mention.key in FILE_KEYS:
            # The old exporter kept the path of the training run, and left the copying to the user.
            same_name = [candidate for candidate in repository.rglob("*") if candidate.name == Path(path).name]
            if len(same_name) == 1:
                tails[mention] = "/" + same_name[0].relative_to(repository).as_posix()
            elif mention.key != "config" or path.endswith(".json"):
                lost.append(f"{mention.file}: {mention.key} names {path}, which is not in the repository")
        elif under:
            tails[mention] = path[len(max(under, key=len)) :]
    if lost:
        raise Unmovable("\n".join(lost) + "\n  Copy each into its model's version folder. Nothing was changed.")
    return tails


def relocate(repository: Path, root: str, dry_run: bool = False) -> list[tuple[Mention, str]]:
    """Returns each path that changes, with its new value."""
    if not root.startswith("/") or not root.isprintable():
        raise Unmovable(f"{root!r} is not an absolute path")
    root = root.rstrip("/")
    manifest_file = repository / "manifest.json"
    try:
        manifest = json.loads(manifest_file.read_bytes()) if manifest_file.exists() else {}
    except ValueError as error:
        raise Unmovable(f"{manifest_file}: cannot be parsed: {error}\n  Build again.") from error
    manifest = manifest if isinstance(manifest, dict) and {"root", "files", "digest"} <= set(manifest) else {}
    tails = _tails(repository, mentions(repository), manifest.get("root"))

    def under(file: Path, base: str) -> bytes:
        return _rewrite(file, lambda mention: base + tails[mention] if mention in tails else mention.path)

    contents = {file: under(file, root) for file in sorted({mention.file for mention in tails})}
    if manifest and manifest["root"] != root:
        sealed = manifest["digest"] == digest(manifest)
        for file, data in contents.items():
            # A file that was edited by hand keeps its old hash, so that a build still protects it.
            name = file.relative_to(repository).as_posix()
            if manifest["files"].get(name) == hashlib.sha256(under(file, manifest["root"])).hexdigest():
                manifest["files"][name] = hashlib.sha256(data).hexdigest()
        manifest["root"] = root
        contents[manifest_file] = manifest_text(manifest) if sealed else json.dumps(manifest, indent=2).encode()
    if not dry_run:
        _replace_all({file: data for file, data in contents.items() if data != file.read_bytes()})
    return [(mention, root + tail) for mention, tail in tails.items() if mention.path != root + tail]


def _replace_all(contents: dict[Path, bytes]) -> None:
    """Everything is written before anything is replaced. After a crash, running again finishes the job."""
    drafts = {file: file.with_name(f".{file.name}.relocating") for file in contents}
    try:
        for file, draft in drafts.items():
            draft.write_bytes(contents[file])
            shutil.copymode(file, draft)
        for file, draft in drafts.items():
            draft.replace(file)
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()
