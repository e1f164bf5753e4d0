"""The bodies of KServe v2 requests and responses over HTTP: a JSON header, followed by the tensors' bytes.

NVIDIA's client writes the same bodies, but takes as long over a small one as the server takes to answer it.
"""

from __future__ import annotations

import functools
import json
import struct
from typing import Any

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from gen_ensemble.data.columns import STRING, Array
from gen_ensemble.repository.config import wire_type
from gen_ensemble.runtime.ensemble import Tensors

HEADER_LENGTH = "Inference-Header-Content-Length"
# Each text is preceded by its number of bytes.
_LENGTH = struct.Struct("<I")
# Requests with the same shapes have the same header, and so do their responses.
_remembered = functools.lru_cache(maxsize=256)


class Malformed(Exception):
    """The body is no KServe v2 response."""


def encode_request(request: Tensors) -> tuple[bytes, int]:
    """Returns the body and the length of its header. It asks for all outputs, as bytes."""
    contents = [_encode_texts(array) if array.dtype.hasobject else array.tobytes() for array in request.values()]
    layout = [
        (name, array.dtype, array.shape, len(content))
        for (name, array), content in zip(request.items(), contents, strict=True)
    ]
    header = _request_header(tuple(layout))
    return b"".join([header, *contents]), len(header)


@_remembered
def _request_header(layout: tuple[tuple[Any, ...], ...]) -> bytes:
    inputs = [
        {"name": name, "shape": shape, "datatype": wire_type(dtype), "parameters": {"binary_data_size": size}}
        for name, dtype, shape, size in layout
    ]
    return json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}, separators=(",", ":")).encode()


def _encode_texts(array: Array) -> bytes:
    texts = (text if isinstance(text, bytes) else str(text).encode() for text in array.flat)
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts)


def decode_response(body: bytes, header_length: int | None = None) -> tuple[Tensors, str]:
    """Returns the tensors, and the model's version if the server states it.

    A proxy may drop the HTTP header that gives `header_length`.
    """
    try:
        if header_length is None:
            header_length = json.JSONDecoder().raw_decode(body.decode("latin-1"))[1]  # one character for each byte
        outputs, size, version = _response_header(body[:header_length])
        start = len(body) - size
        if start < header_length or body[header_length:start].strip():
            raise ValueError("the tensors do not have the stated sizes")
        tensors = {}
        for name, dtype, shape, size, values in outputs:
            if values is not None:
                array = np.array(values, dtype)
            elif dtype.hasobject:
                array = _decode_texts(body[start : start + size])
            else:
                array = np.frombuffer(body[start : start + size], dtype)
            tensors[name] = array.reshape(shape)
            start += size
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise Malformed from error
    return tensors, version


def _parse_response_header(header: bytes) -> tuple[list[tuple[Any, ...]], int, str]:
    parsed = json.loads(header)
    outputs = []
    total_size = 0
    for output in parsed["outputs"]:
        size = output.get("parameters", {}).get("binary_data_size")
        # A server may write a tensor's values into the header instead.
        values = output["data"] if size is None else None
        dtype = np.dtype(triton_to_np_dtype(output["datatype"]))
        outputs.append((output["name"], dtype, tuple(output["shape"]), size or 0, values))
        total_size += size or 0
    return outputs, total_size, str(parsed.get("model_version", ""))


_short_response_header = _remembered(_parse_response_header)


def _response_header(header: bytes) -> tuple[list[tuple[Any, ...]], int, str]:
    """One that holds values may be large, and does not come again."""
    return _parse_response_header(header) if b'"data"' in header else _short_response_header(header)


def _decode_texts(content: bytes) -> Array:
    texts = []
    end = 0
    while end < len(content):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(content, end)[0]
        texts.append(content[start:end].decode())
    return np.array(texts, STRING)
