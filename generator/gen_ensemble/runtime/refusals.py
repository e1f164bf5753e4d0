"""Gives a type to a pipeline's refusal, which is only a message when it leaves ONNX Runtime or a server."""

from gen_ensemble.data.contract import SPLIT_IT
from gen_ensemble.errors import Refused, TooManyRows


def refusal_from(message: str) -> Refused:
    return TooManyRows(message) if SPLIT_IT in message else Refused(message)
