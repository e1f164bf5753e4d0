"""What NVIDIA's images contain."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

CURRENT = "nvcr.io/nvidia/tritonserver:26.07-py3"
LAST_WITH_TENSORFLOW = "nvcr.io/nvidia/tritonserver:25.02-py3"
WITH_CUDA_12 = "nvcr.io/nvidia/tritonserver:25.02-py3"
LAST_WITH_HUGECTR = "nvcr.io/nvidia/merlin/merlin-hugectr:23.08"
# Later ones have Python 3.12, for which NVTabular's pandas has no wheel.
LAST_WITH_NVTABULAR = "nvcr.io/nvidia/tritonserver:24.10-py3"
# The first whose ONNX Runtime (1.19) loads our graphs.
OLDEST_STOCK_RELEASE = "24.10"


@dataclass(frozen=True)
class Image:
    family: str
    release: str
    backends: frozenset[str]

    @property
    def python(self) -> str:
        # Merlin's images were built on Triton releases some months older than their own.
        if self.release < ("23.05" if self.family == "tritonserver" else "23.08"):
            return "3.8"
        return "3.10" if self.release < "24.11" else "3.12"

    @property
    def needs_cuda_13(self) -> bool:
        return self.release >= "25.08"


def driver_warning(reference: str, driver: str) -> str | None:
    """Returns what to tell someone who runs this image on a GPU whose driver we can neither see nor choose."""
    image = known_image(reference)
    if image is None or not image.needs_cuda_13:
        return None
    return (
        f"{reference} uses CUDA 13, which {driver} may not support. If the container does not start or "
        f"finds no GPU, build with `target.image: {WITH_CUDA_12}`."
    )


def default_image(backends: Collection[str]) -> str:
    if "hugectr" in backends:
        return LAST_WITH_HUGECTR
    if "nvtabular" in backends:
        return LAST_WITH_NVTABULAR
    return LAST_WITH_TENSORFLOW if "tensorflow" in backends else CURRENT


def known_image(reference: str) -> Image | None:
    """An image is recognised by its name and tag, so that copies in other registries are too."""
    match = re.search(r"(?:^|/)(tritonserver|merlin-[a-z]+):(\d\d\.\d\d)(-py3)?(@sha256:\w+)?$", reference)
    if match is None:
        return None
    family = match[1]
    release = match[2]
    stock = family == "tritonserver"
    hugectr = family in ("merlin-hugectr", "merlin-inference")
    # Merlin split its inference image by framework in 22.03.
    unsplit = family == "merlin-inference" and release < "22.03"
    frameworks = stock or unsplit or (hugectr and release >= "24.06")
    present = {
        "python": True,
        "tensorrt": stock or unsplit or release >= "23.02",
        "fil": True,
        "onnxruntime": stock,
        "openvino": stock,
        "dali": stock,
        "pytorch": frameworks or family == "merlin-pytorch",
        "tensorflow": release <= "25.02" and (frameworks or family == "merlin-tensorflow"),
        "hugectr": hugectr and release <= "23.08",
        "hps": not stock and release >= "23.02",
    }
    return Image(family, release, frozenset(name for name, has in present.items() if has))
