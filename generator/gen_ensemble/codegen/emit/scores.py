"""What `top_k.score` names: a model's output, or an expression over those and raw columns."""

from __future__ import annotations

import math
from collections.abc import Mapping

from gen_ensemble.codegen.calls import without_filler
from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.emit.relation import Relation
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, DType
from gen_ensemble.errors import Key, SpecError, listing, suggest
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.formulas import formula, parse_score, unknown_column
from gen_ensemble.ir.expressions.tree import BUILT_IN, ITEM, Call, Constant, Reference, Tree

# Names for the places of an output that holds several scores side by side.
Labels = Mapping[str, tuple[str, int]]
_KEY = ("top_k", "score")


def _choices(outputs: Mapping[str, Value], labels: Labels) -> dict[str, tuple[str, int | None]]:
    labelled = {name for name, _ in labels.values()} if len(labels) > 1 else set()
    return {**{name: (name, None) for name in outputs if name not in labelled}, **labels}


def name_scores(
    score: str | None, outputs: Mapping[str, Value], labels: Labels, key: Key = _KEY
) -> tuple[str, int | None]:
    choices = _choices(outputs, labels)
    if score is None and max(len(outputs), len(labels)) > 1:
        raise SpecError(f"the model has several outputs: {listing(choices)}", "Name the one to rank by.", key=key)
    name = score or next(iter(choices))
    if name not in choices:
        raise SpecError(f"the model has no output {name}", suggest(name, choices), key=key)
    return choices[name]


def _score_type(name: str, dtype: DType) -> DType:
    if dtype.kind not in "biuf":
        raise SpecError(f"{name} is text, which cannot be ranked", key=_KEY)
    return FLOAT32 if dtype.itemsize <= 4 and dtype.kind == "f" else FLOAT64


def choose_scores(score: str | None, outputs: Mapping[str, Value], labels: Labels, key: Key = _KEY) -> Value:
    name, place = name_scores(score, outputs, labels, key)
    values = outputs[name] if place is None else outputs[name].slice(place, place + 1, axis=1).shaped(-1, 1)
    return values.cast(_score_type(name, values.dtype)).shaped(*values.shape)


class FormulaScope:
    """The names that a ranking can read: a model's outputs first, then computed columns, then raw ones."""

    def __init__(self, relation: Relation, key: Key = _KEY) -> None:
        """`key` is where the spec gives the score."""
        self.relation = relation
        self.known = [*relation.own_columns, *relation.known_columns]
        self.rows = relation.known_rows
        self.outputs = relation.outputs.as_observed() if relation.outputs else {}
        self.labels: Labels = relation.outputs.labels if relation.outputs else {}
        self._key = key

    def output_named(self, score: str | None) -> tuple[str, int | None] | None:
        """The model's output and the place in it, unless the score is something else."""
        if self.outputs and (score is None or score in _choices(self.outputs, self.labels)):
            return name_scores(score, self.outputs, self.labels, self._key)
        return None

    def scores(self, score: str | None) -> Value:
        """One for each row, with NaN for null."""
        if self.output_named(score):
            return self._one_each(choose_scores(score, self.outputs, self.labels, self._key)).reshape(-1)
        if score is None:
            return self.rows.count.graph.constant([math.nan], FLOAT32).op("Expand", self.rows.count)
        tree = self.formula(score)
        with formula(score, self._key):
            column = self.relation.compile(tree, self._find, self._places(tree), [*self.outputs, *self.labels])
            if column.timestamp or column.offsets:
                raise Invalid(f"it gives a {'list' if column.offsets else 'time'}, and a number is needed")
        return column.as_float(_score_type(score, column.dtype)).reshape(-1)

    def formula(self, score: str | None) -> Tree:
        """What is ranked by, as an expression."""
        if self.output_named(score):
            return Reference(score or next(iter(_choices(self.outputs, self.labels))))
        if score is None:
            return Constant(math.nan)
        return parse_score(score, self.known, self._key)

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
        if name in self.known:
            column = self.relation.raw_column(name, self._key)
            return column if column.offsets else self.relation.scalar_column(name, self._key)
        if name in BUILT_IN:
            return None
        cause = f"the model has no output {name}, and no artifact tells of such a column" if choices else ""
        raise unknown_column(name, [*choices, *self.known], self._key, cause)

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
