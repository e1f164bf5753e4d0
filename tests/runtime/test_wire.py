"""Our KServe bodies against those of NVIDIA's client."""

import json

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from gen_ensemble.runtime import wire

TENSORS = {
    "text": np.array([["é"], [""], ["a\n"]], object),
    "strided": np.arange(12, dtype=np.int16).reshape(3, 4).T[::2],
    "é": np.array([np.nan, -0.0], np.float16),
    "flags": np.array([True, False]),
    "no texts": np.empty((0, 1), object),
    "no numbers": np.empty((2, 0), np.uint64),
}


def nvidias_request():
    inputs = [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in TENSORS.items()
    ]
    body, length = InferenceServerClient.generate_request_body(inputs)
    return json.loads(body[:length]), body[length:]


def test_a_request_is_the_one_that_nvidias_client_writes():
    body, length = wire.encode_request(TENSORS)
    assert (json.loads(body[:length]), body[length:]) == nvidias_request()


@pytest.mark.parametrize("knows_length", [True, False])
def test_a_response_is_read_with_or_without_the_length_of_its_header(knows_length):
    request, contents = nvidias_request()
    in_header = {"name": "plain", "datatype": "BYTES", "shape": [1, 2], "data": ["é", "b"]}
    header = json.dumps({"model_version": "7", "outputs": [in_header, *request["inputs"]]}, ensure_ascii=False).encode()
    tensors, version = wire.decode_response(header + contents, len(header) if knows_length else None)
    assert (version, tensors.pop("plain").tolist()) == ("7", [["é", "b"]])
    assert tensors.keys() == TENSORS.keys()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)
    for malformed in (header + contents[:-1], header + b"x" + contents, b"<html>", b"[]"):
        with pytest.raises(wire.Malformed):
            wire.decode_response(malformed)
