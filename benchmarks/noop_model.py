"""The floor's Triton Python model: it ignores its inputs and answers with zeros."""

import functools
import json
from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._first_input = config["input"][0]["name"]
        types = {out["name"]: triton.triton_string_to_numpy(out["data_type"]) for out in config["output"]}
        widths = {out["name"]: int(out["dims"][-1]) for out in config["output"]}
        results = 1 if "scores" in types else None
        self._zeros = functools.cache(
            lambda rows: {name: np.zeros((results or rows, widths[name]), dtype) for name, dtype in types.items()}
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        rows = triton.get_input_tensor_by_name(request, self._first_input).shape()[0]
        return triton.InferenceResponse([triton.Tensor(*output) for output in self._zeros(rows).items()])
