"""Reads the container's variables and arguments."""

from __future__ import annotations

import argparse
import os
import re
import secrets
from dataclasses import dataclass
from typing import Sequence

from gen_ensemble.errors import SpecError
from gen_ensemble.runtime.triton_api import LOOPBACK, control_token

# The flags that decide whether a model loads. A trial gets these, and none of those about ports, logs or repositories.
_BACKEND_FLAGS = (
    "--backend-directory",
    "--backend-config",
    "--repoagent-directory",
    "--cache-directory",
    "--cache-config",
    "--host-policy",
    "--min-supported-compute-capability",
)


@dataclass(frozen=True)
class ContainerSettings:
    control: str
    # The folder that is served, or with `control`, the folder or URL that is watched.
    root: str
    # Where to fetch one build from.
    storage_uri: str
    poll_seconds: int
    metrics: bool
    # It is random if none was given, which closes model control to everyone outside the container.
    token: str
    triton_flags: Sequence[str]


def read_settings(baked_root: str, arguments: Sequence[str]) -> ContainerSettings:
    """The arguments are an optional root, and then Triton's flags."""
    control = _variable("GEN_ENSEMBLE_CONTROL", "none", "none|poll|explicit", "none, poll or explicit")
    seconds = "15"
    # `publish` reads the same variable and allows 0, which must not stop a server that does not poll.
    if control == "poll":
        seconds = _variable("GEN_ENSEMBLE_POLL_SECONDS", seconds, "[1-9][0-9]{0,5}", "a whole number, from 1 to 999999")
    metrics = _variable("GEN_ENSEMBLE_METRICS", "true", "true|false", "true or false")
    has_root = bool(arguments) and not arguments[0].startswith("-")
    watched = os.environ.get("GEN_ENSEMBLE_REPOSITORY", "")
    root = watched or (arguments[0] if has_root else baked_root)
    root = root.rstrip("/") if root.startswith("gs://") else os.path.abspath(root)
    storage_uri = os.environ.get("AIP_STORAGE_URI", "")
    if control == "none" and (watched or root.startswith("gs://")):
        remedy = "Set GEN_ENSEMBLE_CONTROL to poll or explicit. To fetch one build, set AIP_STORAGE_URI."
        raise SpecError(f"nothing would watch {root}", remedy)
    if control != "none" and storage_uri:
        cause = f"AIP_STORAGE_URI asks for one build, and {control} mode serves what is published"
        raise SpecError(cause, "Set GEN_ENSEMBLE_REPOSITORY instead.")
    if control != "none" and os.environ.get("AIP_MODE"):
        cause = "Vertex AI's port would leave model control open to every client"
        raise SpecError(cause, "Unset GEN_ENSEMBLE_CONTROL, and release with `gen-ensemble deploy vertex`.")
    token = control_token() or secrets.token_hex(16)
    return ContainerSettings(control, root, storage_uri, int(seconds), metrics == "true", token, arguments[has_root:])


def _variable(name: str, default: str, pattern: str, choices: str) -> str:
    # Compose passes an unset variable on as empty.
    value = os.environ.get(name) or default
    if not re.fullmatch(pattern, value):
        raise SpecError(f"{name} is {value!r}", f"Set it to {choices}.")
    return value


def flag_values(flags: Sequence[str], name: str) -> list[str]:
    """Returns each value of one of Triton's flags, whether it follows a space or an equals sign."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(name, dest="values", action="append", default=[])
    return list(parser.parse_known_args(flags)[0].values)


def backend_flags(flags: Sequence[str]) -> list[str]:
    return [f"{name}={value}" for name in _BACKEND_FLAGS for value in flag_values(flags, name)]


def http_address(flags: Sequence[str]) -> str:
    """Returns where a Triton with these flags is reached from inside its container."""
    host = ["0.0.0.0", *flag_values(flags, "--http-address")][-1]
    port = ["8000", *flag_values(flags, "--http-port")][-1]
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
