"""Make the example's artifacts: a fitted NVTabular workflow, a Keras ranker as a SavedModel and held-out rows."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import nvtabular as nvt
import pandas as pd
import tensorflow as tf

HERE = Path(__file__).resolve().parent
SEED = 0
USERS = 100
ITEMS = 200
CATEGORIES = ["books", "games", "garden", "kitchen", "music", "sports"]
TRAINING_ROWS = 16_000
SAVED_USERS = 10
SAVED_CANDIDATES = 20
CATEGORICAL = ["user_id", "item_id", "category"]
WIDTH = 8
EPOCHS = 8
BATCH = 256


def generate() -> pd.DataFrame:
    """Every pair of user and item once, shuffled, so that no held-out pair is met in training."""
    random = np.random.default_rng(SEED)
    user, item = np.divmod(random.permutation(USERS * ITEMS), ITEMS)
    category = random.integers(len(CATEGORIES), size=ITEMS)[item]
    price = (random.lognormal(3, 0.6, ITEMS)[item] * random.uniform(0.7, 1.3, len(item))).round(2)
    # The planted signal: each user's taste in categories, each item's appeal, and a dislike of high prices.
    taste = random.normal(0, 1.5, (USERS, len(CATEGORIES)))[user, category]
    logit = taste + random.normal(0, 0.7, ITEMS)[item] - (np.log(price) - 3) - 1
    return pd.DataFrame(
        {
            "user_id": 1_000 + user,
            "item_id": 50_000 + item,
            "category": np.array(CATEGORIES)[category],
            "price": price.astype(np.float32),
            "label": (random.logistic(size=len(logit)) < logit).astype(np.int32),
        }
    )


def fit_workflow(rows: pd.DataFrame) -> nvt.Workflow:
    ids = CATEGORICAL >> nvt.ops.Categorify()
    price = ["price"] >> nvt.ops.FillMissing() >> nvt.ops.LogOp() >> nvt.ops.Normalize(out_dtype=np.float32)
    return nvt.Workflow(ids + price + ["label"]).fit(nvt.Dataset(rows, cpu=True))


def encode(workflow: nvt.Workflow, rows: pd.DataFrame) -> dict[str, np.ndarray]:
    frame = workflow.transform(nvt.Dataset(rows, cpu=True)).compute()
    return {name: frame[[name]].to_numpy() for name in [*CATEGORICAL, "price"]}


def make_model(workflow: nvt.Workflow) -> keras.Model:
    # The inputs are named after the workflow's columns, so the spec needs no wiring.
    inputs = {name: keras.Input((1,), dtype="int64", name=name) for name in CATEGORICAL}
    inputs["price"] = keras.Input((1,), name="price")
    sizes = nvt.ops.get_embedding_sizes(workflow)
    user, item, category = (
        keras.layers.Flatten()(keras.layers.Embedding(sizes[name][0], WIDTH)(inputs[name])) for name in CATEGORICAL
    )
    features = keras.layers.Concatenate()([keras.layers.Dot(axes=1)([user, category]), item, inputs["price"]])
    return keras.Model(inputs, {"click": keras.layers.Dense(1, activation="sigmoid")(features)})


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a click outscores a non-click, from the clicks' mean rank."""
    ranks = pd.Series(scores).rank().to_numpy()[labels == 1]
    return float((ranks.mean() - (len(ranks) + 1) / 2) / (len(labels) - len(ranks)))


def main() -> None:
    keras.utils.set_random_seed(SEED)
    tf.config.threading.set_intra_op_parallelism_threads(1)  # The order of a parallel sum depends on the cores.
    rows = generate()
    training, held_out = rows[:TRAINING_ROWS], rows[TRAINING_ROWS:]

    # NVTabular pickles the paths it is given, so give it relative ones.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        workflow = fit_workflow(training)
        model = make_model(workflow)
        model.compile(keras.optimizers.Adam(1e-2), {"click": "binary_crossentropy"})
        labels = {"click": training[["label"]].to_numpy(np.float32)}
        model.fit(encode(workflow, training), labels, batch_size=BATCH, epochs=EPOCHS, verbose=0)
        scores = model(encode(workflow, held_out))["click"].numpy()[:, 0]

        workflow.save("workflow")
        model.export("model", verbose=False)
        for name in ("workflow", "model"):
            shutil.rmtree(HERE / name, ignore_errors=True)
            shutil.copytree(name, HERE / name)

    saved = held_out[held_out.user_id < held_out.user_id.min() + SAVED_USERS].groupby("user_id").head(SAVED_CANDIDATES)
    saved.to_parquet(HERE / "rows.parquet", index=False)
    print(f"AUC on {len(held_out):,} held-out rows: {auc(held_out.label.to_numpy(), scores):.3f}")


if __name__ == "__main__":
    main()
