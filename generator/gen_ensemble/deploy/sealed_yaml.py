"""YAML whose first line tells whether it was edited. A record beside it would be read by `kubectl apply -f FOLDER`."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from gen_ensemble.errors import Error


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # Kubernetes reads y, n and 1e3 as a boolean or a number, and PyYAML would leave them bare.
    bare = re.fullmatch(r"[A-Za-z/][\w./:@-]+", text, re.ASCII)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if bare else '"')


_Dumper.add_representer(str, _text)


def _sealed(body: bytes) -> bytes:
    seal = hashlib.sha256(body).hexdigest()[:16]
    return f"# Written by gen-ensemble ({seal}). Once edited, it is replaced only with --force.\n".encode() + body


def _is_unedited(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and (data := path.read_bytes()) == _sealed(data.partition(b"\n")[2])


def write_sealed(documents: Sequence[object], path: Path, force: bool) -> None:
    body = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**16).encode()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        if os.path.lexists(path) and not force and not _is_unedited(path):
            raise Error(
                "gen-ensemble did not write this file, or it was edited since",
                "Move it away, choose another folder with --out, or pass --force to lose it.",
                where=path,
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(_sealed(body))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot be written: {error.strerror}", "Choose another folder with --out.", where=path) from error
