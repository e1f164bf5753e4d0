"""gen-ensemble as a wheel. It is not on PyPI, so Cloud Build and the gateway's image install a build's copy."""

from __future__ import annotations

import functools
import importlib.metadata
import io
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

from gen_ensemble.repository.manifest import files_in
from gen_ensemble.version import __version__

PACKAGE = Path(__file__).parent.parent
# A checkout holds the templates beside the source, and a wheel inside the package.
TEMPLATES = PACKAGE.parent.parent / "templates" if PACKAGE.parent.name == "generator" else PACKAGE / "templates"
# A gateway in front of Triton runs no model and reads no file, and these would double its image's packages.
NOT_FOR_THE_GATEWAY = ("duckdb", "fsspec", "jinja2", "onnx", "onnxruntime")
WHEEL_NAME = f"gen_ensemble-{__version__}-py3-none-any.whl"


@functools.cache
def own_wheel() -> bytes:
    members = {
        f"gen_ensemble/{name}": (PACKAGE / name).read_bytes()
        for name in files_in(PACKAGE)
        if not name.startswith("examples/")
    }
    members |= {f"gen_ensemble/templates/{path.name}": path.read_bytes() for path in TEMPLATES.iterdir()}
    installed, info = importlib.metadata.distribution("gen-ensemble"), f"gen_ensemble-{__version__}.dist-info"
    members |= {
        f"{info}/{name}": (installed.read_text(name) or "").encode() for name in ("METADATA", "entry_points.txt")
    }
    members[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: gen-ensemble\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    members[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*sorted(members), f"{info}/RECORD"]).encode()
    return zipped(members)


def gateway_requirements() -> list[str]:
    """Returns what `gateway --url` needs of the wheel's dependencies, and of those of its `gateway` extra."""
    requirements = []
    for line in importlib.metadata.requires("gen-ensemble") or ():
        requirement, _, condition = line.partition(";")
        is_wanted = "extra" not in condition or re.search(r"extra == .gateway.", condition)
        if is_wanted and re.split(r"[^\w-]", requirement)[0] not in NOT_FOR_THE_GATEWAY:
            requirements.append(requirement.strip())
    return sorted(requirements)


def zipped(members: Mapping[str, bytes]) -> bytes:
    """The same members always give the same bytes. They are not compressed, since zlib's versions would differ."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(members):
            archive.writestr(zipfile.ZipInfo(name), members[name])
    return buffer.getvalue()
