"""Gives the compiler local paths for the artifacts and the output that a spec places at URLs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from gen_ensemble.deploy import storage
from gen_ensemble.errors import Key, SpecError
from gen_ensemble.repository.check.backends import external_files
from gen_ensemble.repository.manifest import REPOSITORY
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import ModelSpec, Spec

_SNAPSHOT = re.compile(r".*?(_opt)?_(?:dense|sparse)_(\d+)\.model(?:\.ntp\.json)?")


@contextmanager
def local_artifacts(spec: Spec) -> Iterator[Spec]:
    """The spec with the path of a download in place of each URL."""
    with ExitStack() as stack:
        changes: dict[str, Any] = {}
        for name, location in (("sample", spec.sample), ("expected", spec.expected)):
            if location and storage.is_url(location):
                changes[name] = str(stack.enter_context(fetched(location, (name,))))
        for name, section, model in (("workflow", spec.workflow, None), ("model", spec.model, spec.model)):
            if section and storage.is_url(section.path):
                path = stack.enter_context(fetched(section.path, (name, "path"), model))
                changes[name] = section.model_copy(update={"path": str(path)})
        yield spec.model_copy(update=changes)


@contextmanager
def local_output(location: str, folder: Path, force: bool) -> Iterator[tuple[Path, Path | str]]:
    """A folder to build in, and where the repository is once the block has ended."""
    if (path := storage.local_path(location)) is not None:
        out = resolve(folder, str(path))
        yield out, out / REPOSITORY
        return
    target = storage.locate(location)
    (target / storage.JOURNAL).entry()  # a store that cannot be reached fails now, not after a long build
    with storage.scratch(target.url) as out:
        yield out, (target / REPOSITORY).url
        storage.upload_output(out, target, force)


@contextmanager
def fetched(url: str, key: Key, model: ModelSpec | None = None) -> Iterator[Path]:
    if (path := storage.local_path(url)) is not None:
        if not path.exists():
            raise SpecError(f"{url} does not exist", "Check the URL.", key=key)
        yield path
        return
    source = storage.locate(url)
    entry = source.entry()
    files = {"": entry} if entry else source.files()
    if not files:
        raise SpecError(f"{source.url} does not exist", "Check the URL.", key=key)
    with storage.scratch(source.parent.url) as folder:
        path = folder / source.name
        if model and model.framework == "hugectr" and entry:
            siblings = _dump_files(source.parent.files(), model.snapshot)
            storage.download(source.parent, {**siblings, source.name: entry}, folder)
        elif model and model.framework == "hugectr":
            path.mkdir()
            storage.download(source, _dump_files(files, model.snapshot), path)
        else:
            storage.download(source, files, path)
            if model and model.framework == "onnx" and entry and (weights := _external_data(path, source.parent)):
                storage.download(source.parent, weights, folder)
        yield path


def _dump_files(files: dict[str, storage.Entry], snapshot: int | None) -> dict[str, storage.Entry]:
    """Without the optimizer's state, which can be twice the size of the tables, and the snapshots not asked for."""
    graphs = [name for name in files if "/" not in name and name.endswith(".json") and not _SNAPSHOT.fullmatch(name)]
    parts = {name: _SNAPSHOT.fullmatch(name.partition("/")[0]) for name in files}
    iterations = {name: int(match[2]) for name, match in parts.items() if match and not match[1]}
    chosen = [name for name, iteration in iterations.items() if iteration == snapshot]
    return {name: files[name] for name in (*graphs, *(chosen or iterations))}


def _external_data(path: Path, folder: storage.Location) -> dict[str, storage.Entry]:
    """A damaged model, or one whose weights are missing, is left for the model's reader to explain."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return {}
    names = {Path(name).as_posix() for name in external_files(model) if ".." not in name.split("/")}
    return {name: entry for name in sorted(names) if (entry := (folder / name).entry())}
