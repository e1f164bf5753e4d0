"""pandas rounds all of a batch's large integers once a function makes one of them null. Served rows stay apart.

So where NVTabular differs on a request that holds such integers, its rows are compared one at a time.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import KEPT_ROWS, Contract
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.reference import ReferenceBuild
from gen_ensemble.tools.verify.report import Report
from gen_ensemble.tools.verify.stages import Stages

# NVTabular takes tens of milliseconds for each request.
_MOST_ROWS = 24


def compare_despite_rounding(
    reference: ReferenceBuild,
    served: Stages,
    request: Tensors,
    answer: Tensors,
    label: str,
    numbers: Array,
    report: Report,
) -> None:
    before = len(report.differences)
    reference.compare(served, request, answer, label, numbers, report)
    found = report.differences[before:]
    contract = served.pipeline.manifest.contract
    if not found or any(difference.row is None for difference in found):
        return
    if contract.cohesion.combines_rows or not _has_large_integers(request, contract):
        return
    del report.differences[before:]
    differing = np.flatnonzero(np.isin(numbers, [difference.row for difference in found if difference.row is not None]))
    rows = np.union1d(differing, np.arange(min(len(numbers), _MOST_ROWS)))
    for row in rows:
        alone = _row_of(request, contract, row)
        answer = {name: array for name, array in served.pipeline.ensemble(alone).items() if name != KEPT_ROWS}
        reference.compare(served, alone, answer, label, numbers[row : row + 1], report)
    if len(rows) < len(numbers):
        report.skipped.append(
            f"Some rows of {label} against NVTabular: it rounds large integers in a batch, so rows were compared alone."
        )


def _has_large_integers(request: Tensors, contract: Contract) -> bool:
    for field in contract.inputs:
        values = request[field.tensors()[0]]
        if field.type in ("int64", "uint64") and np.any((np.abs(values) > 2**53) & (values != field.null)):
            return True
    return False


def _row_of(request: Tensors, contract: Contract, row: int) -> Tensors:
    alone = dict(request)
    for field in contract.inputs:
        if field.is_list:
            values, offsets = field.tensors()
            bounds = request[offsets][row : row + 2]
            alone[values] = request[values][bounds[0] : bounds[1]]
            alone[offsets] = bounds - bounds[0]
        elif field.per_row:
            alone[field.name] = request[field.name][row : row + 1]
    return alone
