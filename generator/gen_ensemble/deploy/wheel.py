"""gen-ensemble as a wheel. It is not on PyPI, so Cloud Build and the gateway's image install a build's copy."""

from __future__ import annotations

import functools
import importlib.metadata
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from gen_ensemble.repository.manifest import files_in
from gen_ensemble.version import __version__

PACKAGE = Path(__file__).parent.parent
# A checkout holds the templates beside the source, and a wheel inside the package.
TEMPLATES = PACKAGE.parent.parent / "templates" if PACKAGE.parent.name == "generator" else PACKAGE / "templates"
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


def zipped(members: Mapping[str, bytes], compression: int = zipfile.ZIP_DEFLATED) -> bytes:
    """The same members always give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(members):
            archive.writestr(zipfile.ZipInfo(name), members[name], compression)
    return buffer.getvalue()
