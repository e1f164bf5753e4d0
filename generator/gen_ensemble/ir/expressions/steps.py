"""An expression in several steps, as in `a = x + 1; a * a`, so that what is used twice is written once."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping

from gen_ensemble.ir.expressions.tree import Reference, Tree

# A part with more nodes than this is named if it is used again, and one that is deeper in any case.
_REPEATED, _DEEPEST = 4, 40


def substituted(tree: Tree, named: Mapping[str, Tree]) -> Tree:
    return _with_replacements(tree, lambda reference: named.get(reference.name))


def with_own_column(tree: Tree, column: str) -> Tree:
    """Spells out `x`, so that the expression means the same under any name."""
    return _with_replacements(tree, lambda reference: Reference(column) if reference.own else None)


def _with_replacements(tree: Tree, replacement_of: Callable[[Reference], Tree | None]) -> Tree:
    done: dict[int, Tree] = {}
    for node in tree.bottom_up():
        replacement = replacement_of(node) if isinstance(node, Reference) else None
        done[id(node)] = replacement or node.with_children([done[id(child)] for child in node.children])
    return done[id(tree)]


def in_steps(tree: Tree) -> str:
    """Its length follows the number of distinct nodes, where that of `str` could double with each."""
    uses, taken = Counter(id(child) for node in tree.walk() for child in node.children), set(tree.columns())
    names = (f"t{number}" for number in itertools.count(1) if f"t{number}" not in taken)
    steps, done = [], dict[int, tuple[Tree, int, int]]()
    for node in tree.bottom_up():
        children = [done[id(child)] for child in node.children]
        short = node.with_children([child_tree for child_tree, _, _ in children])
        size, depth = 1 + sum(child[1] for child in children), 1 + max((child[2] for child in children), default=0)
        if node is not tree and ((uses[id(node)] > 1 and size > _REPEATED) or depth > _DEEPEST):
            steps.append(f"{(name := next(names))} = {short}")
            short, size, depth = Reference(name), 1, 1
        done[id(node)] = short, size, depth
    return "; ".join([*steps, str(done[id(tree)][0])])
