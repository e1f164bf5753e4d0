"""Edits the text of a `config.pbtxt` that a build wrote, to serve it as a release.

The serving image has no protobuf library, so these functions rely on the layout that protobuf's printer gives.
This module needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import codecs
import json
import re
from typing import Mapping

CONFIG = "config.pbtxt"
_NAME = re.compile(r'^name: ".*"$', re.MULTILINE)
_STEP = re.compile(r'^(    model_name: ")(.*)"$', re.MULTILINE)
_VERSION_POLICY = re.compile(r"^version_policy \{\n(?: .*\n)*\}\n", re.MULTILINE)
_PARAMETER = re.compile(
    r'^parameters \{\n  key: "(\w+)"\n  value \{\n    string_value: "(.*)"\n  \}\n\}\n', re.MULTILINE
)


def renamed(config: str, name: str) -> str:
    return _NAME.sub(f'name: "{name}"', config, count=1)


def step_names(ensemble: str) -> list[str]:
    return list(dict.fromkeys(name for _, name in _STEP.findall(ensemble)))


def with_step_suffix(ensemble: str, suffix: str) -> str:
    return _STEP.sub(lambda step: f'{step[1]}{step[2]}{suffix}"', ensemble)


def with_version(ensemble: str, number: int) -> str:
    """Pins the version, by which each response names the release that gave it."""
    policy = f"version_policy {{\n  specific {{\n    versions: [{number}]\n  }}\n}}\n"
    return _VERSION_POLICY.sub("", ensemble) + policy


def parameters(config: str) -> dict[str, str]:
    return {key: codecs.escape_decode(value.encode())[0].decode() for key, value in _PARAMETER.findall(config)}


def with_parameters(config: str, values: Mapping[str, str]) -> str:
    """Sets parameters whose values are printable ASCII, such as JSON. Those that are empty are left out."""
    kept = _PARAMETER.sub(lambda block: "" if block[1] in values else block[0], config)
    added = (
        f'parameters {{\n  key: "{key}"\n  value {{\n    string_value: {json.dumps(value)}\n  }}\n}}\n'
        for key, value in sorted(values.items())
        if value
    )
    return kept + "".join(added)
