"""Gives a repository's steps as many instances as the server has cores, which no `config.pbtxt` can say by itself.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from gen_ensemble.errors import SpecError

CORES_VARIABLE = "GEN_ENSEMBLE_CORES"
# A step with this parameter gets one instance for each so many cores.
CORES_PER_INSTANCE = "gen_ensemble_cores_per_instance"
# What its config says, for a Triton that reads the repository directly.
WRITTEN_INSTANCES = 2
# Servers memory-map the files of this name, so all instances share them.
TABLES_FILE = "tables.bin"
_CONFIG = "config.pbtxt"
_CORES_PER_INSTANCE = re.compile(rf'key: "{CORES_PER_INSTANCE}"\s+value {{\s+string_value: "([1-9]\d*)"')
# A count that someone has edited by hand does not match, and so is kept.
_WRITTEN_GROUP = f"instance_group {{\n  count: {WRITTEN_INSTANCES}\n  kind: KIND_CPU\n}}\n"
_WORKING_MIB = 128
_PYTHON_PROCESS_MIB = 256
# During a release the old build, the new one and its trial are all loaded, beside the server itself.
_SHARE_OF_MEMORY = 1 / 4


def instance_mib(step: Path, runs_in_python: bool) -> float:
    """Estimates the memory that one more instance takes. It holds its weights, and a second copy while it loads."""
    files = (path for path in step.rglob("*") if path.is_file() and path.name != TABLES_FILE)
    weights = sum(path.stat().st_size for path in files) / 2**20
    return 2 * weights + (_PYTHON_PROCESS_MIB if runs_in_python else _WORKING_MIB)


def scaled_configs(repository: Path) -> dict[str, bytes]:
    """Returns, by step, each config that must change for this machine."""
    scalable = {}
    for path in sorted(repository.glob(f"*/{_CONFIG}")):
        config = path.read_bytes().decode(errors="surrogateescape")
        if (found := _CORES_PER_INSTANCE.search(config)) and _WRITTEN_GROUP in config:
            scalable[path.parent] = config, int(found[1])
    if not scalable:
        return {}
    needed = sum(instance_mib(step, 'backend: "python"' in config) for step, (config, _) in scalable.items())
    affordable = int(usable_memory() / 2**20 * _SHARE_OF_MEMORY / needed)
    configs = {}
    for step, (config, cores_each) in scalable.items():
        count = max(min(usable_cores() // cores_each, affordable), 1)
        if count != WRITTEN_INSTANCES:
            group = _WRITTEN_GROUP.replace(str(WRITTEN_INSTANCES), str(count))
            configs[step.name] = config.replace(_WRITTEN_GROUP, group).encode(errors="surrogateescape")
    return configs


def link_with_configs(repository: Path, configs: Mapping[str, bytes], target: Path) -> None:
    """Makes `target` a repository of links into this one, which may be read-only, but with other configs."""
    repository = repository.resolve()
    # Python writes its caches beside a step's script, so that folder is made anew too.
    scripted = [path.parent for path in repository.glob("*/*/model.py")]
    folders = [repository, *(path for path in repository.iterdir() if path.is_dir()), *scripted]
    for folder in folders:
        (target / folder.relative_to(repository)).mkdir()
        for path in set(folder.iterdir()) - set(folders):
            (target / path.relative_to(repository)).symlink_to(path)
    for step, config in configs.items():
        (target / step / _CONFIG).unlink()
        (target / step / _CONFIG).write_bytes(config)


def usable_cores(system: Path = Path("/")) -> int:
    """Returns the cores that this process may run on, or fewer under a container's CPU limit."""
    if stated := os.environ.get(CORES_VARIABLE):
        if not re.fullmatch("[1-9][0-9]{0,3}", stated):
            raise SpecError(f"{CORES_VARIABLE} is {stated!r}", "Set it to a whole number, from 1 to 9999.")
        return int(stated)
    cores = len(os.sched_getaffinity(0))
    for group in _control_groups(system, "cpu"):
        # Version 2 has both numbers in one file. Version 1 has two files.
        numbers = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(numbers) == 2 and numbers[0] > 0:
            cores = min(cores, math.ceil(numbers[0] / numbers[1]))
    return cores


def usable_memory(system: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or a container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(system, "memory"):
        limits += _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _control_groups(system: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and of those above it. A container sees its own as the root."""
    with contextlib.suppress(OSError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from (system / "sys/fs/cgroup" / controllers / path for path in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Returns nothing where a file is missing, or says `max` for no limit."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
