"""`serve --control poll`: the local Triton, with a follower beside it."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from gen_ensemble.data import storage
from gen_ensemble.deploy.releases.follower import LENIENT_READINESS, Follower
from gen_ensemble.deploy.releases.places import Folder, open_place
from gen_ensemble.deploy.releases.trial import LOAD_SECONDS
from gen_ensemble.repository.manifest import find_repository
from gen_ensemble.runtime.server import Server, local_triton
from gen_ensemble.runtime.triton_api import TritonApi, control_token

_CYCLE_SECONDS = 1


@contextlib.contextmanager
def following_server(
    location: str, port: int | None = None, metrics: bool = False, backends: str | None = None
) -> Iterator[Server]:
    path = storage.local_path(location)
    place = Folder(find_repository(path)) if path and path.is_dir() else open_place(location)
    with tempfile.TemporaryDirectory(prefix="gen-ensemble-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        follower = Follower(place, folder, local_triton(folder / "backends", native=backends), _CYCLE_SECONDS)
        server = Server(follower.models, port, [LENIENT_READINESS], "explicit", metrics, backends)
        follower.prepare()
        stop = threading.Event()
        with server:
            api = TritonApi(server.http, LOAD_SECONDS, control_token())
            threading.Thread(target=follower.follow, args=(api, stop), daemon=True).start()
            try:
                yield server
            finally:
                stop.set()
