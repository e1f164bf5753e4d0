"""Downloads and uploads whole repositories.

An object store cannot swap a folder in. So the manifest marks a repository as complete: it is removed before anything
else changes, and written last.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from gen_ensemble.data.storage import (
    OBJECT_STORES,
    Location,
    Progress,
    download,
    local_path,
    locate,
    make_parent,
    reaching,
    scratch,
)
from gen_ensemble.errors import Error, listing
from gen_ensemble.repository.manifest import MANIFEST, REPOSITORY, digest, file_hash, files_in, read_manifest
from gen_ensemble.repository.output import written

log = logging.getLogger(__name__)

# Stands in for the manifest during an upload, so that the next build still knows which files are its own.
JOURNAL = ".gen-ensemble-upload.json"
_ANY_CONTENT = "*"


@contextmanager
def local_copy(location: str, *, need_manifest: bool = True) -> Iterator[Path]:
    """Yields a local path as it is, or else a verified download of the repository at a URL, or in a build's output
    there.
    """
    if (path := local_path(location)) is not None:
        yield path
        return
    source = locate(location)
    if files := (source / REPOSITORY).files():
        source /= REPOSITORY
    elif not (files := source.files()):
        raise Error("there is no such folder", f"Give a built {REPOSITORY} folder.", where=source.url)
    if need_manifest and MANIFEST not in files:
        raise Error(
            f"there is no {MANIFEST}, so this is not a complete repository from gen-ensemble",
            "If its upload was interrupted, build again.",
            where=source.url,
        )
    with scratch(source.url) as folder:
        download(source, files, folder)
        if need_manifest:
            verify(folder)
        yield folder


def verify(repository: Path) -> str:
    """Checks the manifest and each file that it lists. Returns the build's digest."""
    files = read_manifest(repository).files
    values = json.loads((repository / MANIFEST).read_bytes())
    present = set(files_in(repository))
    wrong = [name for name in files if name not in present or file_hash(repository / name) != files[name]]
    if values.get("digest") != digest(values):
        wrong.insert(0, MANIFEST)
    if wrong:
        raise Error(
            f"these files are missing, or differ from what the build wrote: {listing(wrong, 6)}",
            "Make any change in the spec, and build again with --force.",
            where=repository,
        )
    return str(values["digest"])


def upload_repository(repository: Path, target: Location) -> None:
    """Makes `target`, a folder that holds nothing else, a copy of a repository."""
    files = {name: repository / name for name in files_in(repository)}
    present = target.files()
    same = {name for name in files if name in present and present[name].md5 and present[name].matches(files[name])}
    _replace(target, files, present, same, MANIFEST)


def upload_output(out: Path, target: Location, force: bool) -> None:
    """Replaces a build's output, and only where it is still what a build wrote."""
    manifest = f"{REPOSITORY}/{MANIFEST}"
    files = {name: out / name for name in files_in(out)}
    hashes = {name: file_hash(path) for name, path in files.items()}
    present = {f"{REPOSITORY}/{name}": entry for name, entry in (target / REPOSITORY).files().items()}
    for name in files:
        if not name.startswith(f"{REPOSITORY}/") and (entry := (target / name).entry()):
            present[name] = entry

    found = {}
    for name, entry in present.items():
        if name in files and entry.md5 and entry.matches(files[name]):
            found[name] = hashes[name]  # which saves reading it back
    ours = _written(target)
    if not force:
        unread = [name for name in present if name in ours and name not in found]
        if unread:
            log.info("Checking the previous build at %s for edits", target.url)
        found |= {name: (target / name).sha256() for name in unread}
        if foreign := [name for name in present if not {found.get(name), _ANY_CONTENT} & set(ours.get(name, ()))]:
            raise Error(
                "the build would replace files that it did not write, or that were edited since: "
                + listing(foreign, 6),
                "Move them away, choose another folder with --out, or pass --force to lose them.",
                where=target.url,
            )

    whole = target.url.partition("://")[0] in OBJECT_STORES
    journal = {name: [found.get(name, _ANY_CONTENT)] for name in present}
    for name, hashed in hashes.items():
        journal.setdefault(name, []).append(hashed if whole else _ANY_CONTENT)
    with reaching(target.url):
        make_parent(target / JOURNAL)
        target.store.pipe_file((target / JOURNAL).path, json.dumps(journal).encode())
    _replace(target, files, present, {name for name in files if found.get(name) == hashes[name]}, manifest)
    (target / JOURNAL).remove()


def _written(target: Location) -> dict[str, list[str]]:
    """Returns the hashes that earlier builds may have left, by path in the output folder."""
    recorded = written(lambda name: (target / name).read() if (target / name).entry() else b"")
    ours = {name: [hashed] for name, hashed in recorded.items()}
    journal = target / JOURNAL
    with suppress(ValueError, TypeError, AttributeError):
        if journal.entry():
            for name, hashes in json.loads(journal.read()).items():
                ours.setdefault(name, []).extend(map(str, hashes))
    return ours


def _replace(
    target: Location, files: Mapping[str, Path], present: Collection[str], same: Collection[str], manifest: str
) -> None:
    stale = [name for name in present if name not in files and name != manifest]
    if not stale and len(same) == len(files):
        log.info("%s is up to date", target.url)
        return
    changed = [name for name in files if name not in same and name != manifest]
    sizes = {name: files[name].stat().st_size for name in (*changed, manifest)}
    progress = Progress("Uploading to", target.url, sizes.values())
    try:
        if manifest in present:
            (target / manifest).remove()
        for name in stale:
            (target / name).remove()
        _remove_empty_folders(target, stale, files)
        for name, size in sizes.items():
            remote = target / name
            with reaching(remote.url), progress.file(size) as callback:
                make_parent(remote)
                remote.store.put_file(str(files[name]), remote.path, callback=callback)
            if not ((entry := remote.entry()) and entry.matches(files[name])):
                remote.remove()
                raise Error("it was damaged on the way", where=remote.url)
    except Error as error:
        raise error.with_remedy("The upload is unfinished. Run the same command again to finish it.") from error


def _remove_empty_folders(target: Location, stale: Collection[str], kept: Collection[str]) -> None:
    """Where folders are real, Triton would take one that a dropped step left behind for a broken model."""
    if target.url.partition("://")[0] in OBJECT_STORES:
        return
    before, after = ({folder.as_posix() for name in names for folder in Path(name).parents} for names in (stale, kept))
    for name in sorted(before - after, reverse=True):
        with reaching(target.url), suppress(OSError):
            target.store.rmdir((target / name).path)
