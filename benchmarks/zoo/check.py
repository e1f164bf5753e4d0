"""Builds each case in a folder, and compares what is served with the library's answers. The argument is the folder."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gen_ensemble
from benchmarks.zoo.case import Case, Outcome, Unknown, Verdict, read_verdicts
from gen_ensemble.errors import Crashed

TOLERANCE = 1e-5
# This many rows are also sent one at a time, since a model may be right at only one batch size.
_LONE_ROWS = 5
Predict = Callable[[pd.DataFrame], list[Any]]


def judge(verdict: Verdict, case: Case) -> Verdict:
    pipeline = gen_ensemble.load(gen_ensemble.build(case.spec, verdict.folder / "built"))

    def predict(rows: pd.DataFrame) -> list[Any]:
        response = pipeline.predict(rows)
        return [[row[name] for name in case.outputs or row] for row in response.to_pylist()]

    answers = list(case.answers)
    lone_answers = [predict(row)[0] for row in _each(case.rows[:_LONE_ROWS])]
    difference = max(_difference(predict(case.rows), answers), _difference(lone_answers, answers[:_LONE_ROWS]))
    verdict = replace(verdict, difference=difference)
    if difference > TOLERANCE:
        return replace(verdict, outcome=Outcome.WRONG, detail="its answers differ")
    fates = {fate for unknown in case.unknown for fate in _fates(unknown, predict)}
    if None in fates:
        return replace(verdict, outcome=Outcome.WRONG, detail="an unknown id gets an answer that is not the library's")
    return replace(verdict, outcome=Outcome.EQUAL, detail="", unknown=", ".join(sorted(map(str, fates))) or "no ids")


def _fates(unknown: Unknown, predict: Predict) -> list[str | None]:
    """Says what became of each row, or None if it got a wrong answer. One row's refusal must not hide another's."""
    fates: list[str | None] = []
    for number, row in enumerate(_each(unknown.rows)):
        try:
            served = predict(row)
        except Crashed:
            fates.append("fails in the model")
        except gen_ensemble.Error:
            fates.append("refused")
        else:
            is_equal = unknown.answers is not None and _difference(served, [list(unknown.answers)[number]]) <= TOLERANCE
            fates.append(unknown.label if is_equal else None)
    return fates


def _each(rows: pd.DataFrame) -> list[pd.DataFrame]:
    return [rows[number : number + 1] for number in range(len(rows))]


def _difference(served: Sequence[Any], answers: Sequence[Any]) -> float:
    """Returns the largest difference between two numbers. Other text, another shape or a NaN is infinitely far."""
    served_rows = [_flat(row) for row in served]
    answer_rows = [_flat(row) for row in answers]
    if not answer_rows or list(map(len, served_rows)) != list(map(len, answer_rows)):
        return math.inf
    return max(map(_distance, _flat(served_rows), _flat(answer_rows)), default=0.0)


def _flat(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [element for part in value for element in _flat(part)]
    return [value.decode() if isinstance(value, bytes) else value]


def _distance(served: Any, answer: Any) -> float:
    if served == answer:
        return 0.0
    if not isinstance(served, int | float) or not isinstance(answer, int | float) or math.isnan(served - answer):
        return math.inf
    return abs(served - answer)


def check(folder: Path) -> None:
    for verdict in read_verdicts(folder):
        if verdict.case:
            try:
                judge(verdict, verdict.case).save()
            except Exception as error:
                verdict.stopped_by(error).save()


if __name__ == "__main__":
    check(Path(sys.argv[1]))
