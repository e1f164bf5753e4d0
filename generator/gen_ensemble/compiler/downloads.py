"""Gives the compiler local paths for the artifacts and the output that a spec places at URLs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from gen_ensemble.data import storage
from gen_ensemble.data.files import is_glob
from gen_ensemble.errors import Key, SpecError
from gen_ensemble.models.framework import Download
from gen_ensemble.models.registry import FRAMEWORKS
from gen_ensemble.repository import transfer
from gen_ensemble.repository.manifest import REPOSITORY
from gen_ensemble.spec.model import ModelSpec
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec


@contextmanager
def local_artifacts(spec: Spec) -> Iterator[Spec]:
    """The spec with the path of a download in place of each URL."""
    models = {(*place, "path"): model for place, model in spec.models().items()}
    files: dict[Any, str | None] = {
        ("sample",): spec.sample,
        ("expected",): spec.expected,
        **spec.source_files(),
        **spec.vocabulary_files(),
        **{("tables", name, "path"): table.path for name, table in spec.tables.items()},
    }
    locations: dict[Any, str | None] = {
        # A glob is read where it lies.
        **{key: location for key, location in files.items() if not is_glob(location or "")},
        ("workflow", "path"): spec.workflow.path if spec.workflow else None,
        **{key: model.path for key, model in models.items()},
    }
    with ExitStack() as stack:
        for key, location in locations.items():
            if location and storage.is_url(location):
                spec = _with(spec, key, str(stack.enter_context(fetched(location, key, models.get(key)))))
        yield spec


def _with(section: Any, key: Sequence[str], value: str) -> Any:
    if not key:
        return value
    if isinstance(section, dict):
        return section | {key[0]: _with(section[key[0]], key[1:], value)}
    return section.model_copy(update={key[0]: _with(getattr(section, key[0]), key[1:], value)})


@contextmanager
def local_output(location: str, folder: Path, force: bool) -> Iterator[tuple[Path, Path | str]]:
    """A folder to build in, and where the repository is once the block has ended."""
    if (path := storage.local_path(location)) is not None:
        out = resolve(folder, str(path))
        yield out, out / REPOSITORY
        return
    target = storage.locate(location)
    (target / transfer.JOURNAL).entry()  # a store that cannot be reached fails now, not after a long build
    with storage.scratch(target.url) as out:
        yield out, (target / REPOSITORY).url
        transfer.upload_output(out, target, force)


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
        framework = FRAMEWORKS[model.framework] if model else None
        if model and framework and framework.download:
            framework.download(Download(source, files, path), framework.own_keys(model))
        else:
            storage.download(source, files, path)
        yield path
