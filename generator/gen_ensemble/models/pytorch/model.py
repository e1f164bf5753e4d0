"""Holds what TorchScript and `torch.export` models share: they run in a worker, and are checked for hidden state."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.models.pytorch import max_norm
from gen_ensemble.models.pytorch.results import Leaf, leaves
from gen_ensemble.models.signature import Checks, TensorModel, Tensors
from gen_ensemble.models.squeezed import RowAxes
from gen_ensemble.models.stability import DRAWS_NUMBERS, KEEPS_STATE, TRAINING_MODE
from gen_ensemble.models.worker import Worker
from gen_ensemble.runtime.runners.pytorch_runner import from_torch

_RANDOM_PREFIXES = ("rand", "bernoulli", "multinomial", "normal", "uniform", "exponential", "poisson")


class TorchModel(TensorModel):
    """The module is never called in this process, so what is packaged is the model as it was saved."""

    _module: Any

    def __init__(self) -> None:
        self._worker: Worker[Any] = Worker(self._work)
        self._leaves: dict[str, Leaf] = {}
        self._axes = RowAxes()
        # The limits that the file states but its code does not apply.
        self._declared_limits: list[max_norm.NormLimit] = []

    @abstractmethod
    def _forward(self, inputs: Tensors) -> Any:
        """Call the module, and return its result."""

    @abstractmethod
    def _operators(self) -> set[str]:
        """Return the names of the module's operators, as `operator_name` gives them."""

    def run(self, inputs: Tensors) -> Tensors:
        self._leaves, outputs = self._worker(TorchModel._answer, inputs)
        return self._axes.restore(inputs, outputs)

    def close(self) -> None:
        self._worker.stop()

    def why_it_varies(self) -> str:
        operators = self._operators()
        if draws := sorted(name for name in operators if name.startswith(_RANDOM_PREFIXES)):
            return DRAWS_NUMBERS.format(listing(draws))
        return TRAINING_MODE if self._worker(TorchModel._uses_random_numbers) else KEEPS_STATE

    def _check_state(self, checks: Checks) -> list[max_norm.NormLimit]:
        """Refuse a model whose answers depend on its earlier calls. Return the limits that `max_norm` sets."""
        limits = []
        if self._declared_limits or max_norm.RENORM in self._operators():
            self.close()
            limits = self._worker(TorchModel._find_limits, [inputs for inputs, _ in checks])
            max_norm.refuse_bypassed(limits)
        # These answers came after many other calls. A new worker gives them as its first.
        for inputs, expected in (min(checks, key=_size), checks[0]):
            self.close()
            for name, answer in self.run(inputs).items():
                if differ(expected[name], answer):
                    cause = f"the model's {name} depends on the calls before it"
                    raise SpecError(cause, KEEPS_STATE, key=("model", "path"))
        self.close()
        return limits

    # The methods below run in the worker.

    def _work(self, method: Callable[..., Any], *arguments: object) -> Any:
        torch.set_num_threads(1)
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            return method(self, *arguments)

    def _answer(self, inputs: Tensors) -> tuple[dict[str, Leaf], Tensors]:
        random_state = torch.get_rng_state()
        found = leaves(self._forward(inputs))
        self._drew_numbers = not torch.equal(random_state, torch.get_rng_state())
        outputs = {name: from_torch(value) for name, (_, value) in found.items()}
        return {name: leaf for name, (leaf, _) in found.items()}, outputs

    def _uses_random_numbers(self) -> bool:
        return self._drew_numbers

    def _find_limits(self, calls: list[Tensors]) -> list[max_norm.NormLimit]:
        return max_norm.find_limits(
            self._module, lambda: [self._forward(inputs) for inputs in calls], self._declared_limits
        )


def _size(check: tuple[Tensors, Tensors]) -> int:
    return sum(array.size for array in check[0].values())
