"""Refuses a formula that reads the calendar of a time with a zone.

Times are served in UTC, while pandas reads the hour or the date of such a column from its local clock.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from gen_ensemble.codegen.expressions.times import CALENDAR_FUNCTIONS
from gen_ensemble.data.columns import TypeHint
from gen_ensemble.data.inference import Inferred
from gen_ensemble.errors import Key, SpecError
from gen_ensemble.frontends.inputs import Inputs
from gen_ensemble.ir.expressions.tree import COMPARING_FUNCTIONS, Call, Constant, Reference, Tree

# The second is the same in every zone.
_READING_THE_CLOCK = {*CALENDAR_FUNCTIONS, "tz_localize"} - {"second"}
# These take a time, and give either no time or one whose zone the formula states.
_LEAVING_THE_ZONE = {
    *COMPARING_FUNCTIONS,
    "tz_convert",
    "epoch",
    "second",
    "days",
    "seconds",
    "total_seconds",
    "isna",
    "notna",
}
_UTC = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "+00:00")
_DATE = re.compile(r"\d{4}-\d\d")
# A column's name and its zone.
_Zoned = tuple[str, str]


def refuse_unstated_zones(formulas: Mapping[Key, Tree], column_types: Inputs, shown: Mapping[str, TypeHint]) -> None:
    """`shown` has the types that the tables and the sample show."""
    stored_zones = {name: kind.zone for name, kind in shown.items() if isinstance(kind, Inferred)}
    zoned: dict[str, _Zoned] = {}
    for name in {name for tree in formulas.values() for name in tree.columns()}:
        zone = column_types.traits(name).zone or stored_zones.get(name)
        if zone and zone not in _UTC:
            zoned[name] = (name, zone)

    # A feature may be such a time too, and may be read by one that stands before it.
    count = 0
    while count < len(zoned):
        count = len(zoned)
        for key, tree in formulas.items():
            if (result := _zone_of(tree, zoned, key)) and key[0] == "features":
                zoned.setdefault(str(key[1]), (str(key[1]), result[1]))


def _zone_of(tree: Tree, zoned: Mapping[str, _Zoned], key: Key) -> _Zoned | None:
    """Returns the column from which the result has its zone, if it has one."""
    results: dict[int, _Zoned | None] = {}
    for node in tree.bottom_up():
        inherited = next(filter(None, (results[id(child)] for child in node.children)), None)
        if isinstance(node, Reference):
            inherited = zoned.get(node.name)
        elif isinstance(node, Call) and inherited:
            if node.function in _READING_THE_CLOCK or _compares_with_a_date(node):
                raise _refusal(*inherited, key)
            if node.function in _LEAVING_THE_ZONE:
                inherited = None
        results[id(node)] = inherited
    return results[id(tree)]


def _compares_with_a_date(call: Call) -> bool:
    constants = (node.value for node in call.walk() if isinstance(node, Constant))
    return call.function in COMPARING_FUNCTIONS and any(_DATE.match(str(value)) for value in constants)


def _refusal(name: str, zone: str, key: Key) -> SpecError:
    column = Reference(name)
    in_summer = " If the offset changes in summer, name the zone, such as 'Europe/Berlin'." if zone[0] in "+-" else ""
    return SpecError(
        f"{name} is a time in the zone {zone}, and this does not say by which clock to read it",
        f"For the local clock, as in pandas, write `{column}.dt.tz_convert({zone!r}).dt.tz_localize(None)` in place of "
        f"{name}.{in_summer} For UTC, write `{column}.dt.tz_convert(None)`.",
        key=key,
    )
