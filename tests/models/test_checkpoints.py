"""A checkpoint or a pickle is answered with the lines that export it."""

import pickle
import sys
import types

import catboost
import joblib
import keras
import lightgbm
import numpy as np
import pytest
import torch
import xgboost
from sklearn import linear_model, pipeline, preprocessing

from tests.support import cli, try_build

X = np.arange(80.0).reshape(40, 2)
Y = np.arange(40) % 2


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 1))


def keras_network():
    return keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])


def of_module(name):
    """Return an object whose pickle names a module of a library that the tests do not install."""
    kind = type("Saved", (), {"__module__": name})
    sys.modules[name.partition(".")[0]] = types.ModuleType("library")
    sys.modules[name] = types.SimpleNamespace(Saved=kind)
    return kind()


def safetensors(path):
    header = b'{"weight":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'.ljust(640)
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def scikit_learn():
    return pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()).fit(X, Y)


def cat():
    return catboost.CatBoostClassifier(iterations=1, verbose=0, thread_count=1, allow_writing_files=False).fit(X, Y)


FILES = {
    "weights.pt": (lambda path: torch.save(network().state_dict(), path), "state_dict", 'map_location="cpu"))'),
    "old.pth": (lambda path: torch.save(network().state_dict(), path, _use_new_zipfile_serialization=False), "state_dict", "load_state_dict"),
    "epoch.pth": (lambda path: torch.save({"epoch": 3, "model_state_dict": network().state_dict()}, path), "state_dict", '["model_state_dict"])'),
    "whole.pth": (lambda path: torch.save(network(), path), "`torch.save` pickled", "weights_only=False"),
    "last.ckpt": (lambda path: torch.save({"pytorch-lightning_version": "2.5", "state_dict": {}}, path), "Lightning", "load_from_checkpoint"),
    "BPR.pth": (lambda path: torch.save({"config": of_module("recbole.config.configurator"), "state_dict": {}}, path), "RecBole", 'method="predict"'),
    "model.safetensors": (safetensors, "safetensors", "load_model(model"),
    "model.weights.h5": (lambda path: keras_network().save_weights(path), "Keras weights", "load_weights"),
    "model.h5": (lambda path: keras_network().save(path), "Keras model", "keras.models.load_model"),
    "pipeline.joblib": (lambda path: joblib.dump(scikit_learn(), path), "scikit-learn", "rows=raw)"),
    "zlib.joblib": (lambda path: joblib.dump(scikit_learn(), path, compress=3), "scikit-learn", "joblib.load"),
    "xz.joblib": (lambda path: joblib.dump(scikit_learn(), path, compress="xz"), "scikit-learn", "joblib.load"),
    "xgboost.pkl": (lambda path: path.write_bytes(pickle.dumps(xgboost.XGBClassifier(n_estimators=1).fit(X, Y))), "XGBoost", "framework: xgboost"),
    "lightgbm.pkl.gz": (lambda path: joblib.dump(lightgbm.LGBMRegressor(n_estimators=1, verbose=-1).fit(X, Y), path), "LightGBM", "framework: lightgbm"),
    "catboost.pkl": (lambda path: joblib.dump(cat(), path), "CatBoost", "framework: catboost"),
    "als.pkl": (lambda path: joblib.dump(of_module("implicit.cpu.als"), path), "implicit", "inputs=user_items"),
    "bpr.npz": (lambda path: np.savez(path, user_factors=X, item_factors=X, verify_negative_samples=True), "implicit", "BayesianPersonalizedRanking.load"),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _made_up_modules_are_forgotten():
    names = ("recbole", "recbole.config.configurator", "implicit", "implicit.cpu.als")
    real = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    yield
    for name in names:
        sys.modules.pop(name, None)
    sys.modules.update(real)


@pytest.mark.parametrize("name", FILES)
def test_build_and_init_give_the_lines_that_fit_the_file(tmp_path, monkeypatch, name):
    # Keras 3.16 cannot write its weights under NumPy 1.
    monkeypatch.setattr(keras.Variable, "__array__", lambda self, dtype=None: np.asarray(self.numpy(), dtype))
    save, kind, line = FILES[name]
    path = tmp_path / "trained" / name
    path.parent.mkdir()
    save(path)
    results = [
        *(try_build(tmp_path, {"name": "m", "model": {"framework": one, "path": str(path)}}) for one in ("onnx", "tensorflow")),
        cli("build", path, "--out", tmp_path / "out"),
        *(cli("init", *given, "-o", tmp_path / "draft.yaml") for given in (["--model", path], [path], [path.parent])),
    ]  # fmt: skip
    for result in results:
        result.fails(1, kind, line, 'gen_ensemble.export("serving", model, rows=raw', repr(str(path)))
    compile("\n".join(line[4:] for line in results[0].err.splitlines() if line.startswith("    ")), name, "exec")


class Marks:
    """Unpickling this writes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    mark = tmp_path / "mark"
    torch.save({"extra": Marks(mark)}, tmp_path / "model.pt")
    joblib.dump([Marks(mark), scikit_learn()], tmp_path / "model.joblib")
    for name in ("model.pt", "model.joblib"):
        try_build(tmp_path, {"name": "m", "model": {"framework": "pytorch", "path": name}}).fails(1, "export(")
        cli("init", "--model", tmp_path / name, "-o", tmp_path / "draft.yaml").fails(1, "export(")
    assert not mark.exists()


def test_encoders_and_data_in_a_folder_are_no_checkpoint(tmp_path):
    joblib.dump({"item": preprocessing.LabelEncoder().fit(Y)}, tmp_path / "encoders.joblib")
    np.savez(tmp_path / "data.npz", x=X)
    (tmp_path / "items.csv").write_text("item_id,views\n1,5\n2,9\n")
    cli("init", tmp_path, "-o", tmp_path / "spec.yaml").passes()


def test_a_checkpoint_beside_a_saved_model_is_left_out(tmp_path):
    torch.save(network().state_dict(), tmp_path / "last.ckpt")
    cat().save_model(tmp_path / "model.cbm")
    cli("init", tmp_path, "-o", tmp_path / "spec.yaml")
    assert "framework: catboost" in (tmp_path / "spec.yaml").read_text()
