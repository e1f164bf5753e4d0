"""Exports the factors of `implicit` as two tables and a search by inner product. No model needs to run."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.data.columns import FLOAT32, Array
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error, listing
from gen_ensemble.tools.export.draft import Draft, Trained
from gen_ensemble.tools.export.given_encoders import GivenVocabulary, read_encoder

# As many as `recommend` returns by default.
_K = 10
_CHECKED_USERS = 32
_GIVE_ENCODERS = 'Say which id each row of the factors has, as in `encoders={"user_id": users, "item_id": items}`.'


@dataclass(frozen=True)
class _Ids:
    """The raw ids of a column, with their rows in the factors."""

    column: str
    values: pa.Array
    codes: Array

    def fit(self, factors: Array) -> bool:
        return bool(self.codes.min() >= 0 and self.codes.max() == len(factors) - 1)


def draft(trained: Trained) -> Draft:
    model = trained.model.to_cpu() if hasattr(trained.model, "to_cpu") else trained.model
    _require_factors(model, trained.method)
    users, items = _users_and_items(trained, model)
    user_table = {users.column: users.values, "user_factors": _vectors(model.user_factors[users.codes])}
    item_table = {items.column: items.values, "item_factors": _vectors(model.item_factors[items.codes])}
    sources = {"factors": {"query": "user_factors", "embeddings": {"column": "item_factors"}, "k": _K}}
    retrieve: dict[str, Any] = {"item": items.column, "sources": sources}
    top_k: dict[str, Any] = {"k": _K, "over": "candidates"}
    popularity = None
    if trained.inputs is not None:
        interactions = _interactions(trained.inputs, model)[users.codes][:, items.codes]
        user_table["seen"] = pa.LargeListArray.from_arrays(interactions.indptr, items.values.take(interactions.indices))
        retrieve["exclude"] = ["seen"]
        popularity = np.asarray((interactions > 0).sum(axis=0)).ravel()
    elif items.column in trained.table.column_names:
        counts = Counter(trained.table[items.column].to_pylist())
        popularity = np.array([counts[item] for item in items.values.to_pylist()])
    if popularity is not None:
        item_table["popularity"] = pa.array(popularity)
        sources["popular"] = {"sort": "popularity", "k": _K}
        top_k["fallback"] = ["popular"]
    pq.write_table(pa.table(user_table), trained.folder / "users.parquet")
    pq.write_table(pa.table(item_table), trained.folder / "items.parquet")
    tables = {
        "users": {"path": "users.parquet", "key": users.column},
        "items": {"path": "items.parquet", "key": items.column},
    }
    return Draft({"tables": tables, "retrieve": retrieve, "top_k": top_k})


def _require_factors(model: Any, method: str | None) -> None:
    """Refuses a model whose `recommend` is anything but the inner product of its factors."""
    name = type(model).__name__
    if method not in (None, "recommend"):
        raise Error(f"{name}.{method} cannot be exported", "Leave `method` out, to serve `recommend`.")
    if not hasattr(model, "user_factors"):
        remedy = "Write its `similarity` as a table of pairs, and give that to a source's `neighbors`."
        raise Error(f"a {name} has no factors to export", remedy)
    if model.user_factors is None:
        raise Error(f"this {name} is not fitted", "Call its `fit` first.")
    users = np.arange(min(len(model.user_factors), _CHECKED_USERS))
    count = min(_K, len(model.item_factors))
    _, scores = model.recommend(users, None, N=count, filter_already_liked_items=False)
    products = model.user_factors[users] @ model.item_factors.T
    if differ(scores, -np.sort(-products, axis=1)[:, :count]):
        raise Error(f"{name}.recommend does not rank by the inner product of its factors", "Export the plain model.")


def _users_and_items(trained: Trained, model: Any) -> tuple[_Ids, _Ids]:
    """Tells the two encoders apart by their sizes, or else by which column the rows have."""
    if len(trained.encoders) != 2:
        raise Error("the factors have no ids", _GIVE_ENCODERS, where="encoders")
    first, second = (_ids(column, encoder) for column, encoder in trained.encoders.items())
    fitting = [
        (users, items)
        for users, items in ((first, second), (second, first))
        if users.fit(model.user_factors) and items.fit(model.item_factors)
    ]
    if not fitting:
        ranges = listing(f"{ids.column} from {ids.codes.min()} to {ids.codes.max():,}" for ids in (first, second))
        sizes = f"{len(model.user_factors):,} users and {len(model.item_factors):,} items"
        cause = f"the model has {sizes}, numbered from 0, but the codes are {ranges}"
        raise Error(cause, "Give the encoders that made the matrix of training.", where="encoders")
    asked = [(users, items) for users, items in fitting if users.column in trained.table.column_names]
    if not asked:
        raise Error(f"there is no column {fitting[0][0].column}", "Give rows with the users' raw ids.", where="rows")
    if len(asked) > 1:
        cause = f"there are as many users as items, so either {first.column} or {second.column} could be the user"
        raise Error(cause, "Give only the user's column as `rows`.", where="encoders")
    return asked[0]


def _ids(column: Any, encoder: Any) -> _Ids:
    is_one_column = isinstance(column, str)
    vocabulary = read_encoder([column], list(encoder) if isinstance(encoder, range) else encoder).get(column)
    if not is_one_column or not isinstance(vocabulary, GivenVocabulary) or not vocabulary.codes:
        raise Error(f"the encoder of {column} is no vocabulary", _GIVE_ENCODERS, where="encoders")
    if len({isinstance(value, str) for value in vocabulary.codes}) > 1:
        raise Error(f"the ids of {column} mix text and numbers", "Make them all text.", where="encoders")
    return _Ids(column, pa.array(list(vocabulary.codes)), np.array(list(vocabulary.codes.values())))


def _interactions(matrix: Any, model: Any) -> Any:
    shape = (len(model.user_factors), len(model.item_factors))
    if not hasattr(matrix, "tocsr") or matrix.shape != shape:
        cause = f"this is not a sparse matrix of {shape[0]:,} users by {shape[1]:,} items"
        raise Error(cause, "Give the matrix that `fit` was given.", where="inputs")
    return matrix.tocsr()


def _vectors(factors: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(factors.astype(FLOAT32).ravel(), factors.shape[1])
