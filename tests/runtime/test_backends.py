"""The habits of Triton's native backends, which the runners share and a build must allow for."""

import json
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch

from gen_ensemble.repository.config import parse_fields, read_config, write_config
from gen_ensemble.repository.images import known_image
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, infer, predict, try_build
from tests.support.parity import through_triton


def saved_model(folder, function, *specs):
    signature = tf.function(function, autograph=False).get_concrete_function(*specs)
    tf.saved_model.save(tf.Module(), str(folder / "saved"), signature)
    return {"name": "m", "model": {"framework": "tensorflow", "path": "saved"}}


def loaded_config(server, model):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.http}/v2/models/{model}/config") as response:
        return json.load(response)


@pytest.mark.thorough
def test_tensorflow_batches_unasked_except_where_the_build_prevents_it(tmp_path):
    def look_up(item):
        return {"score": tf.gather([0.5, 1.5, 2.5, 3.5] * 4, item)}

    repository = build(tmp_path, saved_model(tmp_path, look_up, tf.TensorSpec([None], tf.int64)))
    shutil.copytree(repository / "m/1", repository / "plain/1")
    column = {"dims": [1], "reshape": {"shape": []}}
    plain = {
        "backend": "tensorflow",
        "max_batch_size": 8,
        "input": [{"name": "item", "data_type": "TYPE_INT64", **column}],
        "output": [{"name": "score", "data_type": "TYPE_FP32", **column}],
    }
    write_config(parse_fields(plain), repository / "plain")
    rows = pa.table({"item": [2, 0, 1]})
    with Server(repository) as server:
        assert "dynamic_batching" in loaded_config(server, "plain")
        # Nothing has validated these ids, so one caller's could fail another's request.
        assert "dynamic_batching" not in loaded_config(server, "m")
        assert through_triton(server, repository, rows)["score"].to_pylist() == [2.5, 0.5, 1.5]
        assert infer(server.http, "m", {"item": np.array([[2], [0]])})["score"].tolist() == [[2.5], [0.5]]
    assert predict(repository, rows)["score"].to_pylist() == [2.5, 0.5, 1.5]


def test_tensorflow_follows_the_dynamic_batching_key(tmp_path):
    spec = saved_model(tmp_path, lambda price: {"score": price * 2}, tf.TensorSpec([None, 1]))
    assert read_config(build(tmp_path, spec) / "m").HasField("dynamic_batching")
    warmup = "[{batch_size: 2, inputs: {price: {data_type: TYPE_FP32, dims: [1], zero_data: true}}}]"
    off = f"serving.model={{dynamic_batching: false, config: {{model_warmup: {warmup}}}}}"
    config = read_config(build(tmp_path, spec, "--set", off) / "m")
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)


def test_tensorflow_gets_a_scalar_with_one_axis(tmp_path):
    specs = tf.TensorSpec([None]), tf.TensorSpec([])
    scaled = saved_model(tmp_path, lambda price, rate: {"score": price * rate}, *specs)
    rows = pa.table({"price": [1.0, 2.0], "rate": [3.0, 3.0]})
    assert predict(build(tmp_path, scaled), rows)["score"].to_pylist() == [3.0, 6.0]
    filled = saved_model(tmp_path, lambda price, rate: {"score": price + tf.reduce_sum(tf.stack([rate, 1.0]))}, *specs)
    try_build(tmp_path, filled).fails(2, "feeds the scalar rate as [1]", "runtime: onnx")


class Names(torch.nn.Module):
    def forward(self, item: torch.Tensor) -> list[str]:
        return [f"item {int(one)}" for one in item]


def test_pytorch_gives_batched_requests_the_first_ones_strings_and_check_says_so(tmp_path):
    model = tmp_path / "repository/m"
    (model / "1").mkdir(parents=True)
    torch.jit.script(Names()).save(str(model / "1/model.pt"))
    fields = {
        "backend": "pytorch",
        "max_batch_size": 2,
        "input": [{"name": "item", "data_type": "TYPE_INT64", "dims": [1]}],
        "output": [{"name": "name", "data_type": "TYPE_STRING", "dims": [1], "reshape": {"shape": []}}],
    }
    write_config(parse_fields(fields), model)
    cli("check", model.parent).passes()
    # The first request waits for the second.
    write_config(parse_fields(fields | {"dynamic_batching": {"max_queue_delay_microseconds": 30 * 10**6}}), model)
    with Server(model.parent) as server, ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda item: infer(server.grpc, "m", {"item": np.array([[item]])}, "grpc"), [1, 2])
        assert {answer["name"].item() for answer in answers} in ({"item 1"}, {"item 2"})
    assert "one caller another's strings in name" in cli("check", model.parent).fails(1).out


# From the Dockerfiles and the support matrix of each release.
@pytest.mark.parametrize(
    ("reference", "python", "backends"),
    [
        ("merlin-inference:22.05", "3.8", {"hugectr"}),
        ("merlin-hugectr:23.05", "3.8", {"hugectr"}),
        ("merlin-hugectr:23.08", "3.10", {"hugectr"}),
        ("merlin-hugectr:24.06", "3.10", {"pytorch", "tensorflow"}),
        ("merlin-pytorch:23.06", "3.8", {"pytorch"}),
        ("merlin-tensorflow:23.12", "3.10", {"tensorflow"}),
        ("tritonserver:23.05-py3", "3.10", {"pytorch", "tensorflow"}),
        ("tritonserver:25.03-py3", "3.12", {"pytorch"}),
    ],
)
def test_what_images_hold(reference, python, backends):
    image = known_image(reference)
    assert (image.python, image.backends & {"hugectr", "pytorch", "tensorflow"}) == (python, backends)


def test_an_image_without_the_models_backend_is_refused(tmp_path):
    spec = saved_model(tmp_path, lambda price: {"score": price * 2}, tf.TensorSpec([None, 1]))
    try_build(tmp_path, spec, "--set", "target.image=merlin-hugectr:23.08").fails(2, "no tensorflow backend")
