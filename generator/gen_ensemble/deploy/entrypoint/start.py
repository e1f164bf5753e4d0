"""Starts Triton in one of the container's three modes."""

from __future__ import annotations

import logging
import os
import re
import shutil
import signal
import tempfile
import threading
from pathlib import Path
from typing import NoReturn

from gen_ensemble.deploy.entrypoint.fetch import manifest_of, prepare
from gen_ensemble.deploy.entrypoint.settings import ContainerSettings, backend_flags, flag_values, http_address
from gen_ensemble.deploy.releases.follower import LENIENT_READINESS, Follower
from gen_ensemble.deploy.releases.trial import LOAD_SECONDS
from gen_ensemble.deploy.stores import open_store
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.repository import relocation
from gen_ensemble.repository.instances import link_with_configs, scaled_configs
from gen_ensemble.runtime.triton_api import TritonApi, restricting_flags
from gen_ensemble.runtime.triton_process import Triton

log = logging.getLogger(__name__)
_SERVER = "tritonserver"
_EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")


def start(settings: ContainerSettings, baked_root: str, baked_entry: str) -> int:
    """Returns Triton's exit status, unless this process has become Triton."""
    # As process 1, Python would ignore these signals for the length of a download.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: os._exit(128 + number))
    root = Path(settings.root)
    if settings.control != "none" and (root / "model_repository" / "manifest.json").exists():
        raise Error(f"{root} is a build's output folder", "Mount the model_repository in it.")
    if settings.control != "poll":
        _become_triton(settings, baked_root, baked_entry)
    return _follow(settings)


def _become_triton(settings: ContainerSettings, baked_root: str, baked_entry: str) -> NoReturn:
    root = Path(settings.root)
    if settings.control == "none":
        prepare(root, Path(baked_root), settings.storage_uri)
    elif not settings.root.startswith("gs://"):
        _check_watched_folder(root)
    flags = [f"--model-repository={_scaled_root(settings) or _safe_path(settings)}"]
    if (root / "ps.json").is_file():
        flags.append(f"--backend-config=hugectr,ps={root}/ps.json")
    if os.environ.get("AIP_MODE"):
        flags.append(f"--vertex-ai-default-model={manifest_of(root).get('entry') or baked_entry}")
    if settings.control == "explicit":
        # A publish that was cut short leaves a step that cannot load.
        flags += [*_EXPLICIT, "--exit-on-error=false"]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(_SERVER, [_SERVER, *flags, *_common_flags(settings)])


def _common_flags(settings: ContainerSettings) -> list[str]:
    flags = [] if settings.metrics else ["--allow-metrics=false"]
    # In its mode `none` Triton refuses model control by itself, and HugeCTR's images are too old for these flags.
    if settings.control != "none" or "explicit" in flag_values(settings.triton_flags, "--model-control-mode"):
        flags += restricting_flags(settings.token)
    return [*flags, *settings.triton_flags]


def _check_watched_folder(root: Path) -> None:
    """What `publish` writes to is only ever read."""
    if not root.is_dir() or not os.access(root, os.R_OK | os.X_OK):
        raise Error(f"{root} is not a folder that user {os.getuid()} can read", "Mount the published folder there.")
    # Its paths could lead to the weights of the baked build, which would load without an error.
    if (root / "ps.json").exists() and relocation.relocate(root, str(root), dry_run=True):
        raise Error(
            f"the paths in {root}/ps.json are for another root, and a watched folder is never changed",
            f"Run `gen-ensemble relocate` on it with --root {root}, or unset GEN_ENSEMBLE_CONTROL.",
        )


def _scaled_root(settings: ContainerSettings) -> str | None:
    """Returns links to the repository with the instances that suit this machine, unless it has those already."""
    if settings.control != "none" or not (configs := scaled_configs(Path(settings.root))):
        return None
    try:
        links = Path(tempfile.mkdtemp(prefix="triton.", dir="/tmp"), "models")
    except OSError as error:
        log.warning("The steps keep the instances in their configs, since /tmp is not writable: %s", error.strerror)
        return None
    link_with_configs(Path(settings.root), configs, links)
    return str(links)


def _safe_path(settings: ContainerSettings) -> str:
    """Triton hands a Python model's path to a shell unquoted, so an unusual root is reached through a link."""
    if settings.root.startswith("gs://") or re.fullmatch(r"[\w./-]*", settings.root, re.ASCII):
        return settings.root
    scripts = [*Path(settings.root).glob("*/*/model.py"), *Path("/opt/tritonserver/backends").glob("*/model.py")]
    if settings.control == "none" and not scripts:
        return settings.root
    link = Path(tempfile.mkdtemp(prefix="triton.", dir="/tmp"), "models")
    link.symlink_to(settings.root)
    return str(link)


def _follow(settings: ContainerSettings) -> int:
    if Path(settings.root, "ps.json").exists():
        cause = "native HugeCTR cannot be switched live, so there is nothing to follow"
        raise SpecError(cause, "Unset GEN_ENSEMBLE_CONTROL.", where=settings.root)
    if {"false", "0", "off"}.intersection(flag_values(settings.triton_flags, "--allow-http")):
        raise SpecError("poll mode controls Triton over HTTP", "Pass --http-address=127.0.0.1 for --allow-http=false.")
    # A container that restarts keeps its files, so a fixed name keeps old copies from piling up.
    folder = Path(tempfile.gettempdir(), "gen-ensemble-follower")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    for_trials = Triton([_SERVER, *backend_flags(settings.triton_flags)], os.environ)
    follower = Follower(open_store(settings.root), folder, for_trials, settings.poll_seconds)
    follower.prepare()
    flags = [f"--model-repository={follower.models}", *_EXPLICIT, LENIENT_READINESS, *_common_flags(settings)]
    stop = threading.Event()
    with Triton([_SERVER], os.environ).running(flags) as server:

        def pass_on(number: int, frame: object) -> None:
            stop.set()
            server.send_signal(number)

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, pass_on)
        api = TritonApi(http_address(settings.triton_flags), LOAD_SECONDS, settings.token)
        threading.Thread(target=follower.follow, args=(api, stop), daemon=True).start()
        status = server.wait()
    return 128 - status if status < 0 else status
