"""Every operator and function of the expression language, on every type, against pandas' own types and values."""

import itertools
import math
import random
import re
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions.compile import compile_tree
from gen_ensemble.codegen.expressions.functions import FUNCTIONS
from gen_ensemble.codegen.expressions.operators import OPERATORS
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import MINUS, OWN, Call, Constant, Items, Reference
from gen_ensemble.ir.expressions.typenames import TYPES

pytestmark = pytest.mark.graph
WHOLE = np.array([0, 1, 1, 2, 3, 7, 100, 127, -1, -5, -128, 0])
FRACTIONS = np.array([0, 1, 1, 2.5, 3, 0.1, 100, 127, -1, -5.5, np.nan, 0])
FRAME = pd.DataFrame(
    {
        "flag": WHOLE % 2 == 1,
        **{f"{name[0]}{np.dtype(name).itemsize}": WHOLE.astype(name) for name in ("int8", "uint8", "int16", "int64")},
        "i4": (WHOLE * 1001).astype("int32"),
        "f4": FRACTIONS.astype("float32"),
        "f8": FRACTIONS,
    }
)
NAMES = list(FRAME)
FRAME = FRAME.join(FRAME.apply(lambda column: np.roll(column, 1)).add_suffix("b"))
OTHERS = [*(f"{name}b" for name in NAMES), "True", "False", "0", "2", "-3", "300", "100000", "0.5", "2.0"]
REAL = "sqrt exp expm1 log log1p log2 log10 sin cos tan tanh sinc floor ceil trunc rint"
UNARY = [
    *(f"np.{name}(A)" for name in f"{REAL} abs absolute negative sign square round isnan".split()),
    *(f"A.{name}()" for name in ("abs", "round", "isna", "isnull", "notna", "notnull")),
    *(f"A.astype('{name}')" for name in TYPES if name != "str"),
    *("-A", "~A", "A.round(1)", "A.isin([1, 2])", "A.isin([True])", "A.clip(0, 5)", "A.clip(0.5, 300)"),
    *("A.clip(upper=300)", "A.where(flagb)", "A.fillna(0)", "A.fillna(0.5)", "A.fillna(True)"),
]
BINARY = [
    *(f"A {sign} B" for sign in ("+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", "&", "|")),
    *(f"B {sign} A" for sign in ("-", "/", "//", "%", "**")),
    *("np.minimum(A, B)", "np.maximum(A, B)", "np.power(A, B)", "np.where(flagb, A, B)", "A.where(flagb, B)"),
]


def from_pandas(text):
    """None where pandas has no answer that a tensor could hold."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            answer = np.asarray(eval(text, {"np": np}, dict(FRAME.items())))
        except (TypeError, ValueError, NotImplementedError):
            return None
    return None if answer.dtype == object else answer


def from_graph(texts, folder):
    graph, results = Graph(), {}
    inputs = {name: graph.input(name, FRAME[name].dtype, [-1, 1]) for name in FRAME}
    rows = RowSpace(inputs["flag"].size())
    for text in texts:
        try:
            column = compile_tree(parse(text), lambda one: Column(inputs[one.name], rows))
        except Invalid:
            continue
        results[text] = graph.output(text, column.as_float() if column.null else column.values, [-1, 1])
    piece = graph.whole()
    piece.save(folder / "model.onnx")
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
    answers = session.run(list(results), {one.name: FRAME[one.name].to_numpy()[:, None] for one in piece.inputs})
    return {text: answer.ravel() for text, answer in zip(results, answers, strict=True)}


def may_differ_in_type(text, ours, theirs):
    """The cases that the manual lists. In most, pandas' type depends on the values in the batch."""
    if "//" in text and (ours, theirs) == (np.float32, np.float64):  # after a division by zero
        return True
    if re.match(r"(?!np|flag)\w+\.where", text):  # pandas looks for a type that fits the values
        return np.can_cast(theirs, ours) or np.can_cast(ours, theirs)
    by_small_constant = re.search(r"(//|%) [1-9]\d*$|(\*\*|,) 2\)?$", text)
    return ours == np.float64 and bool(re.search(r"//|%|\*\*|power", text)) and not by_small_constant


def faults(texts, folder):
    expected = {text: answer for text in texts if (answer := from_pandas(text)) is not None}
    served = from_graph(expected, folder)
    for text, theirs in expected.items():
        ours = served.get(text)
        if ours is None:
            if not any(sign in text for sign in "&|~") or re.fullmatch(r"~?flag( . (flagb|True|False))?", text):
                yield f"{text}: refused"  # logic on numbers is, since it is nearly always a missing bracket
            continue
        if ours.dtype != theirs.dtype and not may_differ_in_type(text, ours.dtype, theirs.dtype):
            yield f"{text}: {ours.dtype}, not {theirs.dtype}"
        if ours.dtype.kind == "f" and theirs.dtype.kind in "iu":  # the float does not wrap around
            fits = ~(np.abs(ours) >= np.iinfo(theirs.dtype).max) & ((ours >= 0) | (theirs.dtype.kind == "i"))
            ours, theirs = ours[fits], theirs[fits]
        tolerance = 8 * np.finfo(ours.dtype).eps if ours.dtype.kind == "f" else 0
        if not np.allclose(ours, theirs, tolerance, 1e-7, equal_nan=True):
            yield f"{text}: {ours.tolist()}, not {theirs.tolist()}"


@pytest.mark.parametrize("form", UNARY)
def test_one_operand(tmp_path, form):
    assert list(faults([form.replace("A", name) for name in NAMES], tmp_path)) == []


@pytest.mark.parametrize("form", BINARY)
def test_two_operands(tmp_path, form):
    texts = [form.replace("A", one).replace("B", other) for one, other in itertools.product(NAMES, OTHERS)]
    assert list(faults(texts, tmp_path)) == []


WORDS = ["x", "df", "np", "pi", "nan", "str", "if", "None", "price", "a-b", "a b", "", "1", "東京", "\ufb01", "\ud800"]
NUMBERS = [0, 1, -1, 2**70, 1.0, -0.0, -2.5, 1e-7, 1e300, math.nan, math.inf, -math.inf, True, False, None]


def random_tree(rng, depth):
    def some(count):
        return tuple(random_tree(rng, depth - 1) for _ in range(count))

    text = rng.choice([rng.choice(WORDS), "".join(rng.choices("a`'\"\\\n\0 ]#é", k=rng.randrange(6)))])
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([OWN, Reference(text), Constant(text), Constant(rng.choice(NUMBERS))])
    if rng.random() < 0.75:
        sign = rng.choice(list(OPERATORS))
        return Call(sign, some(1 if sign in (MINUS, "not") else 2))
    if rng.random() < 0.3:
        return Items(some(rng.randrange(3)))
    keywords = tuple(zip(("lower", "unit"), some(rng.randrange(3)), strict=False))
    return Call(rng.choice(list(FUNCTIONS)), some(rng.randrange(3)), keywords)


def test_a_printed_tree_parses_to_itself():
    rng = random.Random(0)
    for _ in range(3000):
        tree = random_tree(rng, rng.randrange(5))
        assert parse(str(tree)) == tree, str(tree)


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("np.log1p(x).clip(upper=5)", "clip(log1p(x), upper=5)"),
        ("((a - b) - (c * d)) * -2", "(a - b - c * d) * -2"),
        ("0 < `a-b` <= df['x']", "0 < df['a-b'] and df['a-b'] <= df['x']"),
        ("a if x not in (1, 2) else np.nan", "where(not isin(x, [1, 2]), a, np.nan)"),
        ("x.where(a.dt.hour > 3)", "where(hour(a) > 3, x, np.nan)"),
        ("x.str.split(' ').str[1][0:2]", "split(x, ' ')[1][:2]"),
    ],
)
def test_every_form_becomes_a_call(text, printed):
    assert str(parse(text)) == printed


def test_constants_of_different_types_differ():
    assert len({parse(text) for text in ("1", "1.0", "True", "'1'", "np.nan", "math.nan")}) == 5


def test_a_tree_knows_its_columns_and_casts():
    tree = parse("clip(`a-b` * e, upper=pi * b).astype(float32) + (c in ['str(', b]) + int8(`a-b`)")
    assert tree.columns() == ["a-b", "b", "c"]
    assert tree.columns(known={"e"}) == ["a-b", "e", "b", "c"]
    assert tree.casts() == {"float32", "int8"}


def test_a_shared_node_is_compiled_once():
    values, asked = Graph().input("a", np.dtype("float32"), [-1, 1]), []
    tree = Call("sqrt", (Reference("a"),))
    for _ in range(10):
        tree = Call("+", (tree, tree))
    compile_tree(tree, lambda one: asked.append(one.name) or Column(values, RowSpace(values.size())))
    assert asked == tree.columns() == ["a"]
