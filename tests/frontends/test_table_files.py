"""Tables as pandas saves them."""

import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import build, predict, save_identity, try_build

BASE = pd.DataFrame({"id": [10, 20, 30], "x": [1.0, 2, 3]})
TIMES = [pd.Timestamp("2024-01-02 03:04:05"), None, pd.Timestamp("2024-03-01")]
# What is saved, and what must come back.
COLUMNS = {
    "long": (pd.array([1, None, 2**60 + 1], "Int64"), [1, None, 2**60 + 1]),
    "narrow": (np.int8([1, 2, 3]), [1, 2, 3]),
    "flag": ([True, None, False], [1, None, 0]),
    "category": (pd.Categorical(["b", None, "NA"]), ["b", None, "NA"]),
    "code": (["007", "7", "8"], ["007", "7", "8"]),
    "time": (pd.to_datetime(TIMES), TIMES),
    "money": ([decimal.Decimal("1.50"), None, decimal.Decimal("2.25")], [1.5, None, 2.25]),
    "extreme": ([np.inf, 1e15 + 0.5, 1e-7], [np.inf, 1e15 + 0.5, 1e-7]),
    "words": ([["a", "b,c"], None, ["it's", "[d e]"]], [["a", "b,c"], [], ["it's", "[d e]"]]),
    "word_arrays": ([np.array(["a", "b"])] * 3, [["a", "b"]] * 3),
    "arrays": ([np.arange(40), np.arange(0), np.array([-3])], [list(range(40)), [], [-3]]),
    "vectors": ([np.array([1.0, 2.5])] * 3, [[1, 2.5]] * 3),
    "bracketed": (["[new] hat", "[old]", "[x]"], ["[new] hat", "[old]", "[x]"]),
    "nothing": ([None] * 3, [None] * 3),
}


def spec(folder, path, keep=()):
    return {"name": "m", "model": save_identity(folder), "tables": {"t": {"path": path, "key": "id"}}, "keep": [*keep]}


def save(frame, path):
    frame.to_csv(path) if path.suffix == ".csv" else frame.to_parquet(path)
    return path.name


def served(folder, path, keys, keep=()):
    results = predict(build(folder, spec(folder, path, keep)), pa.table({"id": keys})).to_pydict()
    return {name: [None if one != one else one for one in cells] for name, cells in results.items()}


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
def test_columns_of_every_kind_come_back_and_are_null_for_an_unknown_key(tmp_path, name):
    frame = BASE.assign(**{column: saved for column, (saved, _) in COLUMNS.items()}).set_index("id")
    results = served(tmp_path, save(frame, tmp_path / name), [10, 20, 30, 99], COLUMNS)
    for column, (_, cells) in COLUMNS.items():
        assert results[column] == [*cells, [] if isinstance(cells[0], list) else None], column


def test_lists_of_scalars_as_numpy_2_prints_them(tmp_path):
    # Each text is what NumPy 2.4 printed for `list(np.array(values))`. NumPy 1 leaves out the types.
    cases = {
        "ids": ("[np.int64(4611686018427387905), np.int64(-2)]", [2**62 + 1, -2]),
        "small": ("[np.uint8(1)]", [1]),
        "vector": ("[np.float32(0.5), np.float32(1e-05), np.float32(-inf)]", [0.5, 1e-05, -np.inf]),
        "words": ("[np.str_('a (b)'), np.str_('np.int64(1)'), np.str_('nan')]", ["a (b)", "np.int64(1)", "nan"]),
        "flags": ("[np.True_, np.False_]", [True, False]),
    }
    frame = BASE.assign(**{column: text for column, (text, _) in cases.items()})
    results = served(tmp_path, save(frame, tmp_path / "t.csv"), [10], cases)
    for column, (_, values) in cases.items():
        assert results[column] == [values], column


@pytest.mark.parametrize("keys", [pd.RangeIndex(10, 40, 10), np.uint64([2**63 + 1, 2**63, 3])], ids=["range", "uint64"])
def test_an_index_as_the_key(tmp_path, monkeypatch, keys):
    monkeypatch.setattr("gen_ensemble.data.formats.ROWS", 2)
    path = save(BASE[["x"]].set_axis(pd.Index(keys, name="id")), tmp_path / "t.parquet")
    assert served(tmp_path, path, np.array(keys)[::-1])["y"] == [3, 2, 1]


@pytest.mark.parametrize("path", ["parts", "t.csv", "t.jsonl"])
def test_late_cells_decide_a_type_too(tmp_path, monkeypatch, path):
    monkeypatch.setattr("gen_ensemble.data.formats.ROWS", 500)
    monkeypatch.setattr("gen_ensemble.data.delimited._BLOCK", 4096)
    early = pd.DataFrame({"id": list(map(str, range(1500))), "x": 1, "size": 1, "note": None})
    late = pd.DataFrame({"id": ["A1"], "x": 2, "size": 2.5, "note": "new"})
    (tmp_path / "parts").mkdir()
    for number, part in enumerate((early, late)):
        part.to_parquet(tmp_path / f"parts/{number}.parquet")
        part.to_csv(tmp_path / "t.csv", mode="a", header=not number, index=False)
    (tmp_path / "t.jsonl").write_text("".join(one.to_json(orient="records", lines=True) for one in (early, late)))
    results = served(tmp_path, path, ["0", "A1"], ["size", "note"])
    assert results == {"y": [1, 2], "size": [1, 2.5], "note": [None, "new"]}


def test_a_title_and_spaces_after_the_commas(tmp_path):
    (tmp_path / "t.csv").write_text(
        'Stock, as of today, by id, unsorted\nid, x, brand\n10, 1, Acme\n20, 2,"Smith, Jones"\n'
    )
    assert served(tmp_path, "t.csv", [10, 20], ["brand"]) == {"y": [1, 2], "brand": ["Acme", "Smith, Jones"]}


def test_what_a_file_has_lost_is_refused(tmp_path):
    def fails(path, status, *phrases, **extra):
        assert "--" not in try_build(tmp_path, spec(tmp_path, path) | extra).fails(status, *phrases).err

    fails(save(BASE.set_index("id").rename_axis(None), tmp_path / "t.csv"), 2, "rename_axis('id')")
    shortened = save(BASE.assign(v=[np.arange(2000)] * 3), tmp_path / "t.csv")
    fails(shortened, 1, "row 1", "left out the middle", keep=["v"], inputs={"v": {"dtype": "int64", "list": True}})
    fails(save(BASE.assign(x="1,234"), tmp_path / "t.csv"), 1, "decimals or thousands", "Parquet")
    BASE.to_json(tmp_path / "t.json", orient="records")
    fails("t.json", 1, "one object on each line")
    # The index's description outlives a filter, and no longer fits the rows.
    pq.write_table(pa.Table.from_pandas(BASE[["x"]].rename_axis("id"))[1:], tmp_path / "t.parquet")
    fails("t.parquet", 2, "no column id")
