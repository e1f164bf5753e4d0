"""A Triton repository that no build wrote, and changes to it that Triton accepts."""

import shutil

SCRIPT = "class TritonPythonModel:\n    def execute(self, requests):\n        return []\n"
MODEL = """
name: "@m" backend: "python" max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [2] }
output { name: "y" data_type: TYPE_FP32 dims: [3] }
output { name: "spare" data_type: TYPE_FP32 dims: [1] }
"""
STEP = """step { model_name: "@m" model_version: -1
  input_map { key: "x" value: "in" } output_map { key: "y" value: "out" } }"""
ENSEMBLE = f"""
name: "@e" platform: "ensemble" max_batch_size: 4
input {{ name: "in" data_type: TYPE_FP32 dims: [2] }}
output {{ name: "out" data_type: TYPE_FP32 dims: [3] }}
ensemble_scheduling {{ {STEP} }}
"""
M, E = "m/config.pbtxt", "e/config.pbtxt"
# Each is (file, old text, new text). No old text appends, and no new text deletes the file.
SOUND = {
    "as written": (M, "", ""),
    "no name": (M, 'name: "@m"', ""),
    "backend from the file": (M, 'backend: "python"', ""),
    "a step that does not batch": (M, "max_batch_size: 8", "max_batch_size: 0"),
    "a varying size": (M, "dims: [2]", "dims: [-1]"),
    "reshape": (M, "dims: [2]", "dims: [2] reshape { shape: [1, 2] }"),
    "optional input": (M, "", 'input { name: "z" data_type: TYPE_FP32 dims: [1] optional: true }'),
    "dynamic batching": (M, "", "dynamic_batching { preferred_batch_size: [4, 8] }"),
    "exact version": (E, "model_version: -1", "model_version: 1"),
    "skipped warm-up": (M, "", 'model_warmup { name: "w" }'),
}


def write(repository, prefix, change):
    files = {M: MODEL, E: ENSEMBLE, "m/1/model.py": SCRIPT, "e/1/keep": ""}
    file, old, new = change
    if new is not None:
        assert old in files[file]
        files[file] = files[file].replace(old, new, 1) if old else files[file] + new
    for name, text in files.items():
        (repository / (prefix + name)).parent.mkdir(parents=True, exist_ok=True)
        (repository / (prefix + name)).write_text(text.replace("@", prefix))
    if new is None:
        path = repository / (prefix + file)
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return repository
