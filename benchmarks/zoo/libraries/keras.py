"""Keras 3 models behind a `FeatureSpace`, which encodes raw rows itself. Each is served from `model.export`."""

import functools
from pathlib import Path
from typing import Any

import keras
import pandas as pd
import tensorflow as tf
from keras.utils import FeatureSpace

from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown, write_spec

LIBRARY = "Keras"


def _feature_space(hashes_text: bool, folder: Path) -> Case:
    keras.utils.set_random_seed(0)
    features = {
        "user_id": FeatureSpace.integer_categorical(),
        "gender": FeatureSpace.string_categorical(num_oov_indices=0),
        "genre": FeatureSpace.string_categorical(),
        "age": FeatureSpace.float_discretized(num_bins=6),
        "price": FeatureSpace.float_normalized(),
        **({"item_id": FeatureSpace.string_hashed(num_bins=32)} if hashes_text else {}),
    }
    crosses = [FeatureSpace.cross(("gender", "age"), 16), FeatureSpace.cross(("genre", "user_id"), 32)]
    space = FeatureSpace(features, crosses=crosses)

    def tensors(rows: pd.DataFrame) -> dict[str, Any]:
        return {name: tf.constant(rows[name].tolist(), tf.int64 if name == "user_id" else None) for name in features}

    training = data.impressions()
    space.adapt(tf.data.Dataset.from_tensors(tensors(training)))
    encoded = space.get_encoded_features()
    chance = keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(16, "relu")(encoded))
    head = keras.Model(encoded, chance)
    head.compile("adam", "binary_crossentropy")
    head.fit(space(tensors(training)), training["label"].to_numpy(), batch_size=400, verbose=0)

    model = keras.Model(space.get_inputs(), chance)
    model.export(str(folder / "saved"), verbose=False)
    # ONNX cannot hash text as TensorFlow does.
    runtime = "native" if hashes_text else "onnx"
    # The model refuses any gender that it does not know, so the build cannot make rows up.
    training[list(features)][:100].to_parquet(folder / "sample.parquet")
    section = {"framework": "tensorflow", "path": "saved", "runtime": runtime}
    spec = write_spec(folder, model=section, sample="sample.parquet")
    unseen = data.unseen()
    unknown = unseen[:2].assign(user_id=data.UNKNOWN_USER, item_id=data.UNKNOWN_ITEM)[list(features)]
    unknowns = [Unknown(unknown, model.predict(tensors(unknown), verbose=0))]
    return Case(spec, "own file", unseen[list(features)], model.predict(tensors(unseen), verbose=0), unknowns)


MODELS = {
    "FeatureSpace with crosses": functools.partial(_feature_space, False),
    "FeatureSpace with hashed text": functools.partial(_feature_space, True),
}
