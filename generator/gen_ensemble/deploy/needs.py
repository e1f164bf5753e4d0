"""What one server needs in order to run a repository. Cores and memory are estimates."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

from gen_ensemble.repository.config import CONFIG, read_config
from gen_ensemble.repository.instances import CORES_PER_INSTANCE, TABLES_FILE, instance_mib
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.runtime.runners.feast_runner import SETTINGS

_SERVER_MIB = 1024


@dataclass(frozen=True)
class Needs:
    size_mib: int
    memory_mib: int
    cores: int
    gpus: int
    # Python steps pass their tensors through /dev/shm.
    python: bool
    # By live table: the address that it was built with.
    stores: dict[str, str]


def measure(repository: Path, manifest: Manifest, releases: int, given_cores: int | None = None) -> Needs:
    """`releases` is how many builds of this size are loaded at once. Instances follow `given_cores`, if they may."""
    sizes = {name: (repository / name).stat().st_size / 2**20 for name in manifest.files}
    memory = 0.0
    cores = 1
    gpus = 0
    python = False
    stores = dict[str, str]()
    for path in sorted(repository.glob(f"*/{CONFIG}")):
        config = read_config(path.parent)
        step = path.parent.name
        groups = config.instance_group
        instances = sum(group.count or 1 for group in groups) or 1
        follows_cores = CORES_PER_INSTANCE in config.parameters
        cores_each = int(config.parameters[CORES_PER_INSTANCE].string_value) if follows_cores else 1
        if follows_cores and given_cores:
            instances = max(given_cores // cores_each, 1)
        python |= config.backend == "python"
        memory += instances * instance_mib(path.parent, config.backend == "python")
        memory += sum(
            size for name, size in sizes.items() if name.startswith(f"{step}/") and name.endswith(TABLES_FILE)
        )
        gpus = max([gpus, *(max(group.gpus, default=0) + 1 for group in groups if group.kind == group.KIND_GPU)])
        tables = [json.loads(file.read_bytes()) for file in path.parent.glob(f"*/*{SETTINGS}")]
        stores |= {table["table"]: table["url"] for table in tables}
        if not tables:  # a live table's instances only wait
            cores = max(cores, instances * cores_each)
    memory_mib = 256 * math.ceil((_SERVER_MIB + releases * memory) / 256)
    return Needs(math.ceil(sum(sizes.values())), memory_mib, given_cores or cores, gpus, python, stores)
