"""What `top_k.score` names: a model's output, or an expression over those and raw columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from gen_ensemble.codegen.calls import without_filler
from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions.compile import Finder, compile_tree
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, DType
from gen_ensemble.errors import Key, SpecError, listing, suggest
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.formulas import formula, unknown_column
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import BUILT_IN, ITEM, Call, Constant, Reference, Tree

# Names for the places of an output that holds several scores side by side.
Labels = Mapping[str, tuple[str, int]]
_KEY = ("top_k", "score")


def _choices(outputs: Mapping[str, Value], labels: Labels) -> dict[str, tuple[str, int | None]]:
    labelled = {name for name, _ in labels.values()} if len(labels) > 1 else set()
    return {**{name: (name, None) for name in outputs if name not in labelled}, **labels}


def name_scores(score: str | None, outputs: Mapping[str, Value], labels: Labels) -> tuple[str, int | None]:
    choices = _choices(outputs, labels)
    if score is None and max(len(outputs), len(labels)) > 1:
        raise SpecError(f"the model has several outputs: {listing(choices)}", "Name the one to rank by.", key=_KEY)
    name = score or next(iter(choices))
    if name not in choices:
        raise SpecError(f"the model has no output {name}", suggest(name, choices), key=_KEY)
    return choices[name]


def _score_type(name: str, dtype: DType) -> DType:
    if dtype.kind not in "biuf":
        raise SpecError(f"{name} is text, which cannot be ranked", key=_KEY)
    return FLOAT32 if dtype.itemsize <= 4 and dtype.kind == "f" else FLOAT64


def choose_scores(score: str | None, outputs: Mapping[str, Value], labels: Labels) -> Value:
    name, place = name_scores(score, outputs, labels)
    values = outputs[name] if place is None else outputs[name].slice(place, place + 1, axis=1).shaped(-1, 1)
    return values.cast(_score_type(name, values.dtype)).shaped(*values.shape)


def _compile_for_rows(tree: Tree, find: Finder, computed: Mapping[Tree, Column]) -> Column:
    return compile_tree(tree, find, given=computed)


@dataclass(frozen=True)
class Scope:
    """The names that a ranking can read, each for the rows that are ranked."""

    rows: RowSpace
    outputs: Mapping[str, Value]
    labels: Labels
    # Those that retrieval gives. After the model's outputs, they win over raw columns.
    similarities: Mapping[str, Column]
    raw: Callable[[str, Key], Column]
    # The raw columns that something tells the type of.
    known: Collection[str]
    # 1-D: the rows that may rank, unless all may.
    allowed: Value | None = None
    # Compiles a formula, given a way to find columns and some of its subtrees.
    compile: Callable[[Tree, Finder, Mapping[Tree, Column]], Column] = _compile_for_rows

    def scalar(self, name: str, key: Key) -> Column:
        column = self.raw(name, key)
        if column.offsets or column.inner != (1,):
            raise SpecError(f"{name} is a list, and each candidate needs a single value here", key=key)
        return column

    def output_named(self, score: str | None) -> tuple[str, int | None] | None:
        """The model's output and the place in it, unless the score is something else."""
        if self.outputs and (score is None or score in _choices(self.outputs, self.labels)):
            return name_scores(score, self.outputs, self.labels)
        return None

    def scores(self, score: str | None) -> Value:
        """One for each row, with NaN for null."""
        if self.output_named(score):
            return self._one_each(choose_scores(score, self.outputs, self.labels)).reshape(-1)
        tree = self.formula(score)
        score = score or str(tree)
        with formula(score, _KEY):
            column = self.compile(tree, self._find, self._places(tree))
            if column.timestamp:
                raise Invalid("it gives a time, and a number is needed")
        return column.as_float(_score_type(score, column.dtype)).reshape(-1)

    def formula(self, score: str | None) -> Tree:
        """What is ranked by, as an expression."""
        if self.output_named(score):
            return Reference(score or next(iter(_choices(self.outputs, self.labels))))
        if score is None and len(self.similarities) != 1:
            found = f"several similarities: {listing(self.similarities)}" if self.similarities else "no similarity"
            raise SpecError(f"there is no model, and {found}", "Give an expression to rank by.", key=_KEY)
        score = score or next(iter(self.similarities))
        with formula(score, _KEY):
            return Reference(score) if score in (*self.similarities, *self.known) else parse(score)

    def _one_each(self, values: Value) -> Value:
        if any(size != 1 for size in values.shape[1:]):
            raise SpecError(
                f"the model's output has the shape {list(values.shape)}, but ranking rows needs one score for each",
                "If each row scores every item, use `over: catalog`. To rank by one class, write it as in OUTPUT[1].",
                key=("top_k", "over"),
            )
        return without_filler(values, self.rows).reshape(-1, 1)

    def _find(self, reference: Reference) -> Column | None:
        name, choices = reference.name, _choices(self.outputs, self.labels)
        if name in choices:
            return Column(self._one_each(choose_scores(name, self.outputs, self.labels)), self.rows)
        if name in self.similarities:
            return self.similarities[name]
        if name in self.known:
            return self.scalar(name, _KEY)
        if name in BUILT_IN:
            return None
        cause = f"the model has no output {name}, and no artifact tells of such a column" if choices else ""
        raise unknown_column(name, [*choices, *self.similarities, *self.known], _KEY, cause)

    def _places(self, tree: Tree) -> dict[Tree, Column]:
        """`NAME[i]` is one of an output's scores for each row."""
        found: dict[Tree, Column] = {}
        for call in tree.calls(ITEM):
            match call:
                case Call(arguments=(Reference(name), Constant(int(place)))) if name in self.outputs:
                    values = self.outputs[name]
                    width = math.prod(values.shape[1:])
                    if not -width <= place < width:
                        raise Invalid(f"{name} has the shape {list(values.shape)}, and no place {place}")
                    chosen = without_filler(values, self.rows).reshape(-1, width).take([place], axis=1)
                    found[call] = Column(chosen.cast(_score_type(name, values.dtype)), self.rows)
        return found
