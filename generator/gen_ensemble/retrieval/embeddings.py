"""Reads the items' vectors from the file that a team has."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.columns import Array
from gen_ensemble.retrieval.index import Metric


@dataclass(frozen=True)
class Embeddings:
    # One for each vector, as the file has them. They may repeat, or be null.
    ids: pa.Array
    # `[items, width]` float32, with NaN for null.
    values: Array
    # Where the file states one.
    metric: Metric | None = None
    # Whether the file has no ids, so that these are positions.
    numbered: bool = False


def read_embeddings(location: str, item: str) -> Embeddings:
    """`item` names the column of ids."""
    table = pq.read_table(location)
    columns = [np.stack(one.to_numpy()) for one in table.drop_columns(item).columns]
    return Embeddings(table[item].combine_chunks(), np.column_stack(columns).astype(np.float32))
