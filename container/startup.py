"""Puts the repository in place as the container starts, and prints the name of its entry model.

Usage: startup.py ROOT BAKED_ROOT CONTROL. It runs in the serving image, with only the standard library of Python 3.8.
"""

from __future__ import annotations

import hashlib
import http.client
import json
import os
import shutil
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, TypeVar

if TYPE_CHECKING or __package__:
    from gen_ensemble.repository import relocation
else:
    import relocation

T = TypeVar("T")
_ATTEMPTS = 6
_TOKEN_URL = "http://metadata.google.internal/computeMetadata/v1/instance/service-accounts/default/token"


class Failure(Exception):
    pass


class Bucket:
    """Lists and gets objects, which needs fewer permissions than Triton's own gs:// reader."""

    def __init__(self, name: str) -> None:
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
        host = (
            (emulator if "://" in emulator else f"http://{emulator}") if emulator else "https://storage.googleapis.com"
        )
        self._url = f"{host}/storage/v1/b/{name}/o"
        self._token = os.environ.get("GOOGLE_OAUTH_ACCESS_TOKEN", "")
        self._renews = not emulator and not self._token

    def _open(self, url: str) -> Any:
        token = self._token
        if self._renews:  # asked for each time, since a long download outlives a token
            request = urllib.request.Request(_TOKEN_URL, headers={"Metadata-Flavor": "Google"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as answer:
                token = json.load(answer)["access_token"]
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60)

    def names(self, prefix: str) -> set[str]:
        def page(token: str) -> Any:
            query = urllib.parse.urlencode({"prefix": prefix, **({"pageToken": token} if token else {})})
            with self._open(f"{self._url}?{query}") as answer:
                return json.load(answer)

        names: set[str] = set()
        listed: dict[str, Any] = {"nextPageToken": ""}
        while "nextPageToken" in listed:
            listed = _retry(f"listing {prefix}", page, listed["nextPageToken"])
            names.update(item["name"][len(prefix) :] for item in listed.get("items", []))
        return names

    def open(self, name: str) -> Any:
        return self._open(f"{self._url}/{urllib.parse.quote(name, safe='')}?alt=media")


def _retry(what: str, action: Callable[..., T], *arguments: Any) -> T:
    for attempt in range(_ATTEMPTS):
        try:
            return action(*arguments)
        except (OSError, http.client.HTTPException, ValueError) as error:
            failure = f"{what} failed: {error}"
            if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429):
                break
            if attempt < _ATTEMPTS - 1:
                time.sleep(0.2 * 2**attempt)
    raise Failure(
        f"{failure}\n  Check that the upload is whole, and that the service account may list and read it."
        "\n  Outside Google Cloud, set GOOGLE_OAUTH_ACCESS_TOKEN."
    )


def _source(location: str) -> tuple[set[str], Callable[[str], Any]]:
    """The names under a gs:// URL or a folder, and a way to open each."""
    if location.startswith("gs://"):
        name, _, prefix = location[len("gs://") :].partition("/")
        bucket, prefix = Bucket(name), prefix.rstrip("/")
        if prefix:
            prefix += "/"
        return bucket.names(prefix), lambda relative: bucket.open(prefix + relative)
    folder = Path(location)
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}, lambda name: (folder / name).open("rb")


def fetch(location: str, root: Path) -> None:
    names, open_file = _source(location)
    inner = "" if "manifest.json" in names else "model_repository/"
    if inner + "manifest.json" not in names:
        raise Failure(f"{location} has no manifest.json, so it is not a complete repository.\n  Upload it again.")

    def read_manifest() -> tuple[bytes, dict[str, str]]:
        with open_file(inner + "manifest.json") as source:
            data = source.read()
        values = json.loads(data)
        if values.get("digest") != relocation.digest(values):
            raise ValueError("it does not match its digest")
        return data, values["files"]

    manifest, hashes = _retry("reading manifest.json", read_manifest)
    for name in hashes:
        if inner + name not in names or name.startswith("/") or ".." in name.split("/"):
            raise Failure(f"{location} lacks {name}, which its manifest lists.\n  Upload it again.")

    incoming = root / ".incoming"
    shutil.rmtree(incoming, ignore_errors=True)
    _refuse_foreign(root)

    def download(name: str) -> None:
        (incoming / name).parent.mkdir(parents=True, exist_ok=True)
        hashed = hashlib.sha256()
        with open_file(inner + name) as source, (incoming / name).open("wb") as target:
            for block in iter(lambda: source.read(1 << 20), b""):
                hashed.update(block)
                target.write(block)
        if hashed.hexdigest() != hashes[name]:
            raise ValueError("its hash differs from the manifest's")

    print(f"Fetching {len(hashes)} files from {location}", file=sys.stderr)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: _retry(f"fetching {name}", download, name), hashes))
        # At every moment the manifest in the root lists what lies there, so a restart can clear it.
        for path in set(root.iterdir()) - {incoming, root / "manifest.json"}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        (root / "manifest.json").write_bytes(manifest)
        for path in incoming.iterdir():
            path.rename(root / path.name)
    finally:
        shutil.rmtree(incoming, ignore_errors=True)


def _refuse_foreign(root: Path) -> None:
    manifest = root / "manifest.json"
    ours = {"manifest.json", *(json.loads(manifest.read_bytes())["files"] if manifest.exists() else ())}
    for path in root.rglob("*"):
        if not path.is_dir() and "__pycache__" not in path.parts and path.relative_to(root).as_posix() not in ours:
            raise Failure(f"fetching would delete {path}.\n  Pass an empty folder as the first argument.")


def prepare(root: Path, baked: Path) -> str:
    location = os.environ.get("AIP_STORAGE_URI", "")
    if not location and not any(root.glob("*/config.pbtxt")):
        if not (baked / "manifest.json").exists():
            raise Failure(f"{root} holds no repository.\n  Mount one there, or set AIP_STORAGE_URI.")
        location = str(baked)
    if location and Path(location).resolve() != root.resolve():
        fetch(location, root)
    if relocation.relocate(root, str(root), dry_run=True):
        relocation.relocate(root, str(root))
    return _entry(root)


def watch(location: str) -> str:
    """What `publish` writes to is only ever read."""
    if location.startswith("gs://"):
        return ""
    root = Path(location)
    if not root.is_dir() or not os.access(root, os.R_OK | os.X_OK):
        raise Failure(f"{root} is not a folder that user {os.getuid()} can read.\n  Mount the published folder there.")
    if (root / "model_repository" / "manifest.json").exists():
        raise Failure(f"{root} is a build's output folder.\n  Mount the model_repository in it.")
    # Its paths could lead to the weights of the baked build, which would load without an error.
    if (root / "ps.json").exists() and relocation.relocate(root, str(root), dry_run=True):
        raise Failure(
            f"the paths in {root}/ps.json are for another root, and a watched folder is never changed."
            f"\n  Run `gen-ensemble relocate` on it with --root {root}, or unset GEN_ENSEMBLE_CONTROL."
        )
    return _entry(root)


def _entry(root: Path) -> str:
    manifest = root / "manifest.json"
    return str(json.loads(manifest.read_bytes())["entry"]) if manifest.exists() else ""


if __name__ == "__main__":
    try:
        print(prepare(Path(sys.argv[1]), Path(sys.argv[2])) if sys.argv[3] == "none" else watch(sys.argv[1]))
    except (Failure, relocation.Unmovable) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}\n  The root must be writable, unless the repository was built for it.")
    except (ValueError, KeyError) as error:
        sys.exit(f"error: manifest.json in {sys.argv[1]} is damaged: {error!r}\n  Build again.")
