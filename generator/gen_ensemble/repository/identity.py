"""What tells one build from another, in its manifest and on a server."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from pathlib import Path

from gen_ensemble.repository.config import CONFIG, as_json, read_config, write_config
from gen_ensemble.repository.manifest import Manifest, contract_text, digest, file_hash, files_in
from gen_ensemble.repository.write import PARAMETER_SERVER

# Parameters of the ensemble's config, which any Triton shows to its clients.
BUILD_PARAMETER = "gen_ensemble_build"
CONTRACT_PARAMETER = "gen_ensemble_contract"


def seal(repository: Path, manifest: Manifest) -> Manifest:
    """Names a finished build after its content, in the ensemble's config and in the manifest that is returned."""
    files = {name: file_hash(repository / name) for name in files_in(repository)}
    # Some settings, such as an input's default, change the answers and yet no file.
    contract = contract_text(manifest.contract)
    build = digest(files | _settings(repository, manifest.root) | {CONTRACT_PARAMETER: contract})
    entry = repository / manifest.entry
    config = read_config(entry)
    config.parameters[BUILD_PARAMETER].string_value = build
    config.parameters[CONTRACT_PARAMETER].string_value = contract
    write_config(config, entry)
    return replace(manifest, build=build, files=files | {f"{manifest.entry}/{CONFIG}": file_hash(entry / CONFIG)})


def _settings(repository: Path, root: str) -> dict[str, str]:
    """Returns the files that `relocate` rewrites, without the root, so that a moved build is still the same one."""
    parsed = {
        f"{path.parent.name}/{CONFIG}": as_json(read_config(path.parent)) for path in repository.glob(f"*/{CONFIG}")
    }
    parsed |= {path.name: json.loads(path.read_bytes()) for path in repository.glob(PARAMETER_SERVER)}
    rooted = re.compile(f'(?<=[",]){re.escape(json.dumps(root.rstrip("/"))[1:-1])}/')
    return {name: rooted.sub("/", json.dumps(values, sort_keys=True)) for name, values in parsed.items()}
