"""The expression language's functions on awkward columns, against pandas and Python themselves."""

import itertools
import math
import random
import re
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from tritonclient.utils import InferenceServerException

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions.compile import compile_tree
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.runtime.server import Server
from tests.support import build, predict
from tests.support.fitting import fit, nvt, transform
from tests.support.parity import assert_same, through_triton

ROWS, RNG, DAY = 240, random.Random(0), 86400 * 10**9


def column(chosen, draw, dtype=None):
    values = [*chosen, *(draw() for _ in range(ROWS - len(chosen)))]
    RNG.shuffle(values)
    return pd.Series(values, dtype=dtype)


def some_text():
    return "".join(RNG.choices("aabAB  ,,.-+01_\n\t\x1c\xa0ßİıſKΣΣσ'\u0301\u00adǅ٣²東😀", k=RNG.randrange(9)))


def some_time():
    return None if RNG.random() < 0.1 else pd.Timestamp(RNG.randrange(-9000 * DAY, 30000 * DAY))


FRAME = pd.DataFrame(
    {
        "s": column([None, None, "", "a", "b", "ab", "ab\n", "a ab b", "ΟΔΟΣ", "-1", "+", "12", "٣²", " ", "ab," * 50], some_text, object),
        "digits": column(["0", "-0", "+7", "007", str(2**63 - 1), str(-(2**63))], lambda: str(RNG.randrange(-(10**18), 10**18))),
        "decimals": column([None, "1.", ".5", "-1E3", "1e308"], lambda: repr(RNG.uniform(-1, 1) * 10.0 ** RNG.randrange(-30, 30)), object),
        "i": column([2**63 - 1, -(2**63), 2**53 + 1, 2**53, 3 * 10**9, 15, 25, -25, 250], lambda: RNG.randrange(-3, 12)),
        "small": column([127, -128], lambda: RNG.randrange(-3, 12), "int8"),
        "n": column([None] * 20 + [15, 25, -35, 1250], lambda: RNG.randrange(-3, 12), "Int64"),
        "f": column([math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 2.0, 5.0, 0.1, 2.675, 1e300, 1e-300, 710.0, 25.0, 2.0**53], lambda: RNG.randrange(-3000, 3000) / RNG.choice([1000, 200, 8, 0.2])),
        "g": column([math.nan, math.inf, 0.0, 0.1, 1.0, 2.5], lambda: RNG.uniform(-30, 30), "float32"),
        "wide": column([], lambda: RNG.uniform(-1, 1) * 10.0 ** RNG.randrange(-5, 22)),
        "c": column([], lambda: RNG.random() < 0.5),
        "t": column([pd.Timestamp(one) for one in ("2020-01-01", "2020-02-29", "2021-01-03", "2024-12-30", "1999-12-31 23:59:59")], some_time),
        "u": column([], some_time),
    }
)  # fmt: skip
# As lists, the same values are cut into rows here.
OFFSETS = np.array([0, 0, 1, *sorted(RNG.choices(range(1, ROWS), k=70)), ROWS, ROWS])
NAMES = {**dict(FRAME.items()), "n": FRAME.n.astype(float), "np": np, "pd": pd, "nan": math.nan, "inf": math.inf}
NAMES |= {"timestamp": pd.Timestamp, "timedelta": pd.Timedelta}
MANY = {key * 7: key / 2 for key in range(-1500, 1500)}

# An expression that pandas also runs, or one with its equivalent.
CHOICES = [
    *(f"{name}.{method}(c)" for name in "sfnt" for method in ("where", "mask")),
    *("f.mask(c, 3)", "s.mask(c, 'z')", "f.mask(c, other=g)", "t.mask(c, timestamp('2020-01-01'))"),
    ("where(c, None, s)", "s.mask(c)"),
    ("where(c, small, None)", "small.where(c)"),
    ("where(c, 'é', None)", "c.map({True: 'é'})"),
    ("where(c, None, 2)", "c.map({False: 2})"),
    *("np.where(c, 'a', 'é')", "np.where(c, 1, 0.5)", "np.where(c, True, False)"),
    ("require(f, c | ~c, 'never')", "f"),
    ("require(s, True, 'never')", "s"),
    ("xor(c, f > 0)", "c ^ (f > 0)"),
    *(f"{name}.between(1, 5, inclusive={side!r})" for name in "fn" for side in ("both", "neither", "left", "right")),
    *("f.between(n, g)", "t.between('2000-01-01', timestamp('2020-01-01'))"),
    *("np.select([f > 1, c], [1, 2])", "np.select([f > 1, c], [small, g], default=nan)", "np.select([c, f > 1], ['a', 'b'])"),
    *("np.select([c, f > 1], [s, 'b'], None)", "np.select([c, f > 1], [n, 0.5], -1)"),
    *(
        f"pd.cut({name}, {edges}, labels={labels}, right={right}, include_lowest={lowest})"
        for name, edges in (("f", "[0, 0.1, 2, inf]"), ("g", "[-inf, 0.1, 1, 2.5]"), ("n", "[0, 1, 5, 9]"), ("i", f"[0, 2, 5, {2**53}]"))
        for labels, right, lowest in ((False, True, False), (["a", "é", "c"], True, True), ([5, 3, 1], False, True))
    ),
    *(f"np.digitize({name}, {edges}, right={right})" for name in "fn" for edges in ([0, 1, 1, 5], [5, 2.0, 0]) for right in (True, False)),
]  # fmt: skip
TABLES = [
    *(f"{name}.isin({choices})" for name in ("i", "n", "f", "small") for choices in ("[]", "[1, 'a']", "[nan, 2.0]", "[None, 1]", "[0, 1, 2, 3, 5, 300, 2.5]", list(MANY))),
    *("s.isin([])", "s.isin([None, 'a', 1])", "s.isin(['', 'a', 'b', 'ab', 'ΟΔΟΣ', '12'])", "c.isin([1])", f"i.isin([{2**53 + 1}])"),
    ("isin(g, [0.1, 2.5], exact=True)", "g.isin([0.1, 2.5])"),
    ("g in [0.1, 2.5]", "(g == 0.1) | (g == 2.5)"),
    *(f"{name}.map({table})" for name in ("i", "n", "f", "g") for table in ("{}", "{1: 'a', 2.0: 'é', 3: None}", "{nan: 7, 0.1: 1, 1: nan}", "{1: True, 'a': False}", "{None: 4, 1: 2}", MANY)),
    *("s.map({'a': 1, '': 2, None: 3})", "s.map({'a': 'b', 'ΟΔΟΣ': None})", "c.map({True: 'y', False: 'n'})"),
    ("map(c, {1: 5, 0.0: 6}, -1)", "c.map(lambda v: {1: 5, 0.0: 6}[v])"),
    ("map(n, {True: 5, 2: None}, -1)", "n.map(lambda v: {True: 5, 2: None}.get(v, -1))"),
    ("map(s, {'a': 'b', 'b': None}, default=s)", "s.map(lambda v: {'a': 'b', 'b': None}.get(v, v))"),
    ("map(n, {1: 5}, default=f)", "f.mask(n == 1, 5)"),
    *(f"{name}.replace({how})" for name in ("small", "n", "f", "g") for how in ("1, 2", "{1: 2, 2: 1}", "[0, 1], nan", "[0, 1], [300, 0.1]", "nan, 0", "[None], 0", "{None: 0}", "0.1, 5", "'a', 'b'", "[inf, -inf], 0")),
    *("s.replace('a', 'é')", "s.replace({'': None, 'a': 'b', 'b': 'a'})", "s.replace([nan], 'none')", "s.replace(1, 2)", "c.replace(1, 5)", "small.replace(True, 5)", "small.map({True: 5, 2: 6})", "c.replace({True: 5, False: 2})"),
]  # fmt: skip
PATTERNS = ["", "a", "a|B", r"\d", r"^\w+$", r"\s\S", "b$", r"b\Z", "^$", r"\bab\b", r"\b(a|ab)\b", "[^a-z]{3}", "a.b", "(?s)a.", "(?m)^a|b$", "k|s|i", "(?a)\\w\\W", "(?i:σ)a*?,", r"[^\W\d]\d", "(ab?)+,"]  # fmt: skip
TEXTS = [
    *(f"s.str.{name}()" for name in ("lower", "upper", "strip", "lstrip", "rstrip", "isdigit")),
    *(f"s.str.{name}({chars!r})" for name in ("strip", "lstrip", "rstrip") for chars in ("", "ab ^]Σ")),
    *(f"s.str.{name}({part})" for name in ("startswith", "endswith") for part in ("''", "()", "('a', 'Σ', '.')", "'a', na=False", "'\\n', na=True")),
    *(f"s.str.contains({pattern!r}, case={case})" for pattern in PATTERNS for case in (True, False)),
    *("s.str.contains('.', regex=False, na=False)", "s.str.contains('ss', case=False, regex=False)"),
    *(f"s.str.replace({old!r}, {new!r})" for old in (".", "a", "ab", "aa", "", r"\s+", "[^a-z]", r"\.", r"\d") for new in ("", "é_")),
    *("s.str.replace('.', '-', regex=True)", "s.str.replace('a.', '\\\\', regex=False)", "s.str.zfill(5)", "s.str.zfill(0)"),
    *(f"s.str[{start}:{stop}]" for start in ("", 1, -2) for stop in ("", 0, 3, -1)),
    *(f"s.str.split({how}).str[{place}]" for how in ("", "','", "',', 1", "None, 1", "'a', n=2") for place in (0, 1, 3, -1, -2)),
    *(f"s.str.split({how}).str.len()" for how in ("", "',', 1", "None, 2")),
    *("s.str.split().str.join('_')", "s.str.split(',', 1).str[:3].str.join('_')", "s.str.strip().str.lower().str.upper()"),
    *("digits.astype('int64')", "decimals.astype('float64')"),
]  # fmt: skip
ROUNDING = [
    *(f"np.{test}({name})" for test in ("isinf", "isfinite") for name in "fgn"),
    *(f"{name}.round({decimals})" for name in ("f", "g", "n", "small") for decimals in (-1, -2)),
    *((f"decimal_round({name}, {n})", f"{name}.map(lambda v: round(v, {n}))") for name in ("f", "g", "n", "wide") for n in (0, 1, 2, 7, 15, -1, -3)),
    *(f"np.{name}({sides})" for name in ("fmin", "fmax") for sides in ("f, n", "n, 2", "2, f", "f, nan", "nan, f")),
]  # fmt: skip
REALS = [
    *(f"np.{name}({of})" for name in ["arctan", "arcsin", "arccos", "sinh", "cosh", "cbrt", "exp2", "radians", "degrees", "fabs"] for of in ("f", "g", "n", "wide")),
    *(f"np.{name}({sides})" for name in ("arctan2", "hypot") for sides in ("f, n", "n, f", "f, f", "wide, -2", "0, f", "g, 2")),
    ("math.atan2(f, n) + math.asin(f)", "np.arctan2(f, n) + np.arcsin(f)"),
]  # fmt: skip
TIMES = [
    *(f"t.dt.{part}" for part in ("week", "is_month_start", "is_month_end", "days_in_month", "normalize()")),
    *(f"(t - {other}).dt.{part}" for other in ("u", "timestamp('2020-01-01T01:02:03.5')") for part in ("days", "seconds")),
    *(f"t {sign} timestamp('2020-01-01')" for sign in ("<", ">=", "==", "!=")),
    *(f"(t - u) {sign} timedelta({7 * DAY})" for sign in ("/", "//", "<", ">=", "!=")),
    *(f"t + timedelta({DAY})", "t - timedelta(-5)", "timedelta(1) + t", "u + (t - u)", "(timestamp('2020-01-01') - t).dt.days"),
    *("(t - u) / (t - timestamp('1990-01-01'))", "(t - u + timedelta(5)) > (u - t)", f"t > timestamp('2020-01-01') - timedelta({DAY})"),
]  # fmt: skip
ELEMENTWISE = [case if isinstance(case, tuple) else (case, case) for case in CHOICES + TABLES + TEXTS + ROUNDING + REALS + TIMES]  # fmt: skip
OF_ROWS = [
    ("len(s)", "s.str.len()"),
    *((f"full({name}, {value})", f"[{value}] * len(s)") for name in "sn" for value in ("1", "0.5", "'é'", "True", "None")),
]  # fmt: skip
OF_LISTS = {
    **{f"{name}[{place}]": (name, lambda row, at=place: row[at] if -len(row) <= at < len(row) else None) for name in "sifnct" for place in (0, 2, -1, -3)},
    **{f"list_sum({name})": (name, sum) for name in ("small", "n", "f", "c")},
    **{f"list_mean({name})": (name, lambda row: sum(row) / len(row) if row else None) for name in "nf"},
    **{f"list_{how.__name__}({name})": (name, lambda row, how=how: how(row) if row else None) for name in "infgc" for how in (np.min, np.max)},
    "full(s, 3)": ("s", lambda row: 3),
}  # fmt: skip


class Served:
    """Many expressions in one graph."""

    def __init__(self, texts, folder, as_lists=False):
        graph, self.as_lists, self.feeds, self.results, columns = Graph(), as_lists, {}, {}, {}

        def send(name, array):
            self.feeds[name] = array if as_lists else array[:, None]
            return graph.input(name, array.dtype, [-1] if as_lists else [-1, 1])

        offsets = send("offsets", OFFSETS) if as_lists else None
        rows = RowSpace(offsets.size() - 1 if as_lists else send("rows", np.zeros(ROWS)).size())
        for name, series in FRAME.items():
            nullable = series.hasnans and series.dtype.kind != "f"
            values = series.fillna("a" if series.dtype == object else 1).to_numpy(object if series.dtype == object else "int64") if nullable and series.dtype.kind != "M" else series.to_numpy()  # fmt: skip
            null = send(f"{name} null", series.isna().to_numpy()) if nullable else None
            time = values.dtype.kind == "M"
            columns[name] = Column(
                send(name, values.view("int64") if time else values), rows, offsets, null, timestamp=time
            )
        for number, text in enumerate(texts):
            result = self.results[text] = compile_tree(parse(text), lambda one: columns.get(one.name))
            for part, value in (("values", result.values), ("null", result.null)):
                if value:
                    graph.output(f"{part} {number}", value, [-1] if result.offsets else [-1, 1])
        graph.whole().save(folder / "model.onnx")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options)

    def run(self, empty=False):
        feeds = {one.name: self.feeds[one.name] for one in self.session.get_inputs()}
        feeds = {name: array[: int(name == "offsets")] if empty else array for name, array in feeds.items()}
        outputs = dict(
            zip((one.name for one in self.session.get_outputs()), self.session.run(None, feeds), strict=True)
        )
        answers = {}
        for number, (text, result) in enumerate(self.results.items()):
            values = outputs[f"values {number}"].ravel()
            null = outputs.get(f"null {number}", np.zeros(len(values))).ravel()
            values = map(pd.Timestamp, values) if result.timestamp else values.tolist()
            answers[text] = [None if absent else value for value, absent in zip(values, null, strict=True)]
        return answers


def differences(text, ours, theirs):
    tolerance = (1e-6 if "(g" in text else 2e-15) if any(text in (one, one[0]) for one in REALS) else 0
    for row, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        if pd.isna(one) or pd.isna(other):
            same = pd.isna(one) and pd.isna(other)
        else:
            same = one == other or (tolerance and math.isclose(one, other, rel_tol=tolerance))
        if not same:
            return [f"{text[:80]}: {one!r}, not {other!r}, in row {row}"]
    return []


def from_pandas(text):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return pd.Series(eval(text, NAMES)).astype(object).tolist()


@pytest.mark.graph
@pytest.mark.parametrize("as_lists", [False, True])
@pytest.mark.ci_cases(2, older=1)
def test_values_are_those_of_pandas(tmp_path, as_lists):
    cases = dict(ELEMENTWISE if as_lists else ELEMENTWISE + OF_ROWS)
    served = Served(cases, tmp_path, as_lists)
    answers = served.run()
    faults = [fault for text in cases for fault in differences(text, answers[text], from_pandas(cases[text]))]
    assert not faults, "\n".join(faults)
    assert not any(served.run(empty=True).values())


@pytest.mark.graph
def test_one_value_from_each_list(tmp_path):
    served, faults = Served(OF_LISTS, tmp_path, as_lists=True), []
    for text, ours in served.run().items():
        name, compute = OF_LISTS[text]
        faults += differences(text, ours, [compute(NAMES[name][a:b].tolist()) for a, b in itertools.pairwise(OFFSETS)])
    assert not faults, "\n".join(faults)
    assert not any(served.run(empty=True).values())


@pytest.mark.graph
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("require(f, f < 5, 'f is too large')", "f is too large"),
        ("isna(require(s, notna(s), 's is needed'))", "s is needed"),
        ("require(1, c, 'c must hold')", "c must hold"),
        ("int64(s)", "must be a plain whole number"),
        ("int64(decimals)", "must be a plain whole number"),
        ("int32(digits)", "within int32"),
        ("float64(digits + 'x')", "must be a plain number"),
        ("decimal_round(i, -1)", "beyond int64"),
        (f"t + timedelta({2**63 - 1})", "out of range"),
        ("days(t - timestamp('1700-01-01'))", "out of range"),
    ],
)
def test_a_request_fails_where_there_is_no_answer(tmp_path, text, message):
    served = Served([text], tmp_path)
    assert served.run(empty=True) == {text: []}
    with pytest.raises(Exception, match=f"Bad request: .*{message}"):
        served.run()


@pytest.mark.graph
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cut(f, 4)", "from the other rows"),
        ("cut(f, [1, 1])", "each above"),
        ("cut(f, [0, 1, 2], labels=['a'])", "a list of 2"),
        ("map(s, {'a': 1, 'b': 'c'})", "all text or all numbers"),
        ("map(s, {None: 1, np.nan: 2})", "the same null"),
        ("map(c, {1: 5, 0: 6})", "none of these keys"),
        ("map(t, {1: 2})", "cannot be a key"),
        ("replace(s, 'a', 1)", "text does not combine"),
        ("replace(f, 1)", "the old and the new"),
        ("select([c], [1, 2])", "as many choices"),
        ("between(f, 0, 1, True)", "inclusive must be"),
        ("contains(s, '(')", "not a valid pattern"),
        ("contains(s, 'a(?=b)')", "look ahead"),
        ("contains(s, 'a$b')", "only at its end"),
        (r"contains(s, 'a\\b.')", "only at an end"),
        ("contains(s, 'a{1001}')", "at most 1000"),
        ("contains(s, '(a{900}){900}')", "too large"),
        ("s.str.replace('a|bc', '')", "plain text or one class"),
        (r"s.str.replace('ab', '\\1')", "backslash"),
        ("s.split(',', 0)[0]", "0 cuts"),
        ("lower(f)", "text is expected"),
        ("list_sum(f)", "a list column"),
        ("t > timestamp('2020-01-01T00:00+01:00')", "with no zone"),
        ("tz_convert(t, 'Asia/Tokyo') > timestamp('2020-01-01')", "the constant has none"),
        ("normalize(tz_convert(t, 'Asia/Tokyo'))", "ambiguous"),
        ("t - u > 5", "only with a duration"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, text, cause):
    with pytest.raises(Invalid, match=re.escape(cause)):
        Served([text], tmp_path)


# The column, the expression, and the function that it stands for.
FITTED = [
    ("s", "x.str.strip().str.lower()", lambda x: x.str.strip().str.lower()),
    ("s", r"x.str.replace(r'\s+', '_').str[-3:]", lambda x: x.str.replace(r"\s+", "_", regex=True).str[-3:]),
    ("s", r"x.str.contains(r'^\w+$', na=False)", lambda x: x.str.contains(r"^\w+$", na=False)),
    ("s", "x.map({'a': 1.5, 'ab': 2})", lambda x: x.map({"a": 1.5, "ab": 2})),
    ("f", "cut(x, [-inf, 0, 2, 5], labels=False)", lambda x: pd.cut(x, [-np.inf, 0, 2, 5], labels=False)),
    ("f", "decimal_round(x, 2)", lambda x: x.map(lambda value: round(value, 2))),
    ("wide", "require(arctan(x), isfinite(x), 'wide must be finite')", lambda x: np.arctan(x)),
    ("l", "list_sum(x)", lambda x: x.map(sum)),
]


def test_a_fitted_workflow_through_triton(tmp_path):
    frame = FRAME[["s", "f", "wide"]].assign(l=[[row, 2, 3][: 1 + row % 3] for row in range(ROWS)])
    outputs = [[name] >> nvt.ops.Rename(name=f"c{number}") >> nvt.ops.LambdaOp(function) for number, (name, _, function) in enumerate(FITTED)]  # fmt: skip
    workflow = fit(tmp_path, sum(outputs[1:], outputs[0]), frame)
    functions = {f"lambda_c{number}": text for number, (_, text, _) in enumerate(FITTED)}
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow", "functions": functions}})
    expected = transform(workflow, frame)
    assert_same(predict(repository, pa.table(frame)), expected)
    with Server(repository) as server:
        assert_same(through_triton(server, repository, pa.table(frame)), expected)
        with pytest.raises(InferenceServerException, match="wide must be finite"):
            through_triton(server, repository, pa.table(frame.assign(wide=math.inf)))
