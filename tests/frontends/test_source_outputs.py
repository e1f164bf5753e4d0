"""A source's `output`, which says which of its models' outputs is the vector."""

import numpy as np

from tests.support import try_build
from tests.support.retrieval import WIDTH, Shop, onnx_model, tower


def test_an_output_must_belong_to_one_of_the_models(tmp_path):
    shop = Shop(tmp_path, np.random.default_rng(0))
    matrix = f"float[rows, {WIDTH}]"
    signature = f"({matrix} look) => ({matrix} same, {matrix} opposite)"
    item_model = onnx_model(tmp_path, "two", signature, "same = Identity(look) opposite = Neg(look)")

    def build_with(output, **items):
        return try_build(tmp_path, shop.spec({"near": {"model": tower(tmp_path), "k": 5, "output": output, **items}}))

    build_with("nonsense", embeddings="embedded.parquet").fails(2, "sources.near.output", "nonsense", "vector")
    build_with("nonsense", item_model=tower(tmp_path, "one", "look")).fails(2, "sources.near.output", "nonsense")
    build_with("opposite", item_model=item_model).passes()
