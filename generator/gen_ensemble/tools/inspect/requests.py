"""Requests in the files that curl and perf_analyzer send."""

from __future__ import annotations

import itertools
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from gen_ensemble.data.contract import Contract
from gen_ensemble.data.source import Source
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.repository.config import read_config
from gen_ensemble.repository.manifest import is_ours, read_manifest
from gen_ensemble.runtime.splitting.constraints import with_max_results
from gen_ensemble.runtime.splitting.parts import split_into_parts
from gen_ensemble.runtime.splitting.requests import requests
from gen_ensemble.runtime.tensors import request_json
from gen_ensemble.tools.inspect.overview import Overview, blank_request, curl

_MOST_REQUESTS = 256
_PART_ROWS = 1 << 16


def write(
    repository: Path, overview: Overview, request: Path | None, perf_data: Path | None, rows: str | None, batch: int
) -> Overview:
    """Returns the commands that send the files."""
    if not is_ours(repository):
        if rows:
            raise SpecError("another tool's repository does not say how rows become tensors", where="--rows")
        bodies = [json.dumps(blank_request(overview["inputs"])).encode()]
    elif rows:
        bodies = _of_rows(read_manifest(repository).contract, rows, batch, _MOST_REQUESTS if perf_data else 1)
    else:
        bodies = [(repository / "request.json").read_bytes()]
    entry = overview["entry"]
    commands = {}
    if request:
        request.write_bytes(bodies[0])
        commands["curl"] = curl(entry, f"@{request}")
    if perf_data:
        batched = read_config(repository / entry).max_batch_size > 0
        steps = [_step(json.loads(body)["inputs"], batched) for body in bodies]
        perf_data.write_text(json.dumps({"data": steps}, ensure_ascii=False) + "\n", encoding="utf-8")
        words = ["perf_analyzer", "-m", entry, "-i", "grpc", "-u", "127.0.0.1:8001", "--input-data", str(perf_data)]
        commands["perf_analyzer"] = shlex.join(words)
    return commands


def _of_rows(contract: Contract, location: str, batch: int, max_requests: int) -> list[bytes]:
    part = next(split_into_parts(Source(location, contract.inputs), contract, _PART_ROWS), None)
    if part is None:
        raise Error("there are no rows to make a request of", where=location)
    batching = contract.cohesion
    table = part.table
    if batching.indivisible:
        contract = replace(contract, max_rows=min(contract.max_rows, batch))
        table = table.slice(0, contract.max_rows)
    else:
        contract = with_max_results(contract, min(batch, batching.max_results or batch))
        if batching.reach and not batching.grouped_by:
            contract = replace(contract, max_rows=min(contract.max_rows, batch + 2 * batching.reach))
    return [request_json(request.tensors) for request in itertools.islice(requests(table, contract), max_requests)]


def _step(inputs: list[dict[str, Any]], batched: bool) -> dict[str, Any]:
    """perf_analyzer makes its own batches, so for a model that takes those it is given one row, without that axis."""
    step = {}
    for tensor in inputs:
        rows = tensor["shape"][0] if batched else 1
        shape = tensor["shape"][1:] if batched else tensor["shape"]
        step[tensor["name"]] = {"content": tensor["data"][: len(tensor["data"]) // rows], "shape": shape}
    return step
