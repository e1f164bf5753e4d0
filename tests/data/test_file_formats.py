"""One random table gives the same answers in every format, under every key that takes a file.

The expected values are the table's own, as Python holds them before any file is written.
"""

import csv
import json
import random
from datetime import datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import gen_ensemble
from tests.support import build, cli, predict, save_identity

ROWS = 12
FORMATS = ["plain", "decimal", "dictionary", "partitioned", "csv", "jsonl"]


def random_table(seed):
    rng = random.Random(seed)
    numbers = rng.sample(range(1, 1000), ROWS)
    ids = [[2**62 + number for number in numbers], [f"{number:05}" for number in numbers]][seed % 2]
    return {
        "item": ids,
        "x": [number / 100 for number in rng.sample(range(1, 100), ROWS)],
        "price": [rng.choice([None, rng.randrange(10**7) / 100]) for _ in range(ROWS - 1)] + [19.99],
        "parent": [rng.randrange(2**60, 2**61) for _ in range(ROWS - 1)] + [None],
        "sizes": [rng.choice(["8,10", "12", "6,8"]) for _ in range(ROWS - 1)] + ["8,10"],
        "version": [rng.choice(["1.9", "1.10", "2.0"]) for _ in range(ROWS - 2)] + ["1.1", "1.10"],
        "phone": [f"+49{rng.randrange(10**9)}" for _ in range(ROWS)],
        "title": [rng.choice(["Amélie, 2001", 'The "One"', "NA", "A|B|C|D|E|F|G|H|I|J|K|L|M"]) for _ in range(ROWS)],
        "weights": [[rng.randrange(1, 1000) / 1000 for _ in range(rng.randrange(1, 4))] for _ in range(ROWS)],
        "sold": [datetime(2024, 1, 1) + timedelta(seconds=rng.randrange(10**7)) for _ in range(ROWS)],
        "label": [row % 2 for row in range(ROWS)],
        # In order, so that partitioning keeps the order of the rows.
        "shelf": [f"top/{row // 5}" for row in range(ROWS)],
    }


def as_decimals(cells):
    """As BigQuery exports NUMERIC."""
    numeric = pa.decimal128(38, 9)
    if isinstance(cells[0], list):
        return pa.array([[Decimal(str(number)) for number in cell] for cell in cells], pa.list_(numeric))
    if all(isinstance(cell, int | float | None) for cell in cells):
        return pa.array([None if cell is None else Decimal(str(cell)) for cell in cells], numeric)
    return pa.array(cells)


def write(folder, stem, form, columns):
    path = folder / f"{stem}.{form if form in ('csv', 'jsonl') else 'parquet'}"
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    if form == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *(row.values() for row in rows)])
    elif form == "jsonl":
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    elif form == "partitioned":
        shelves = [f"top/{row // 5}" for row in range(len(rows))]
        pq.write_to_dataset(pa.table(columns | {"shelf": shelves}), path, partition_cols=["shelf"])
    else:
        arrays = {name: as_decimals(cells) if form == "decimal" else pa.array(cells) for name, cells in columns.items()}
        if form == "dictionary":
            arrays = {name: cells if pa.types.is_list(cells.type) else cells.dictionary_encode() for name, cells in arrays.items()}  # fmt: skip
        pq.write_table(pa.table(arrays), path)
    return path.name


def cells_of(column):
    return [None if cell != cell else cell for cell in column.to_pylist()]


def check(results, table, kept):
    assert results["y"].to_pylist() == pytest.approx(table["x"])
    for name in kept:
        assert cells_of(results[name]) == table[name], name


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("form", FORMATS)
def test_as_a_table_and_as_embeddings(tmp_path, form, seed):
    table = random_table(seed)
    kept = [name for name in table if name not in ("item", "x")]
    vectors = {"item": table["item"], "vector": [[x] for x in table["x"]]}
    source = {"model": save_identity(tmp_path), "embeddings": write(tmp_path, "vectors", form, vectors), "k": ROWS}
    spec = {
        "name": "m",
        "tables": {"items": {"path": write(tmp_path, "items", form, table), "key": "item", "columns": kept}},
        "retrieve": {"item": "item", "sources": {"near": source}},
        "top_k": {"k": ROWS, "over": "candidates"},
        "keep": [name for name in kept if name != "weights"],
    }
    [result] = gen_ensemble.load(build(tmp_path, spec)).predict([{"x": 1}]).to_pylist()
    order = sorted(range(ROWS), key=lambda row: -table["x"][row])
    assert result["item_ids"] == [table["item"][row] for row in order]
    assert result["scores"] == pytest.approx([table["x"][row] for row in order])
    for name in spec["keep"]:
        assert [None if cell != cell else cell for cell in result[name]] == [table[name][row] for row in order], name

    spec = {"name": "m", "model": source["model"], "tables": {"items": {"path": spec["tables"]["items"]["path"], "key": "item"}}, "keep": kept}  # fmt: skip
    check(gen_ensemble.load(build(tmp_path, spec)).predict({"item": table["item"]}), table, kept)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.slow
def test_as_a_sample_with_its_scores_and_as_input(tmp_path, form, seed):
    table = random_table(seed)
    kept = [name for name in table if name not in ("x", "label")]
    rows = tmp_path / write(tmp_path, "rows", form, table)
    expected = write(tmp_path, "expected", form, {"score": table["x"]})
    spec = {"name": "m", "model": save_identity(tmp_path), "sample": rows.name, "expected": expected, "keep": kept}
    repository = build(tmp_path, spec)
    check(predict(repository, rows), table, kept)
    report = json.loads(cli("evaluate", repository, rows, "--json").passes().out)
    assert report["metrics"]["auc"] == pytest.approx(roc_auc_score(table["label"], table["x"]))
    cli("compare", repository, repository, rows).passes()
