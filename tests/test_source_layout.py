"""What keeps the source easy to find one's way in. `lint-imports` holds the order of the packages."""

import ast
import graphlib
from collections import defaultdict

from tests.support import ROOT

SOURCE = ROOT / "generator"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}


def test_no_two_public_classes_have_one_name():
    homes = defaultdict(list)
    for module, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_no_modules_import_each_other_even_inside_functions():
    imports = defaultdict(set)
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                named = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                imports[module] |= named & MODULES.keys()
    # It raises an error that lists the modules of a circle.
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(MODULES) // 2
