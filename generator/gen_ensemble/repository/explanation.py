"""`explain.onnx`: a graph beside the steps, which no server loads, that tells what became of each item.

It takes values from inside the served steps, and reads their tables in place. Its metadata says where those values are,
and which of its outputs are the columns of which section.
"""

from __future__ import annotations

from dataclasses import dataclass

from gen_ensemble.repository.stages import Probe

EXPLANATION = "explain.onnx"
EXPLANATION_TABLES = "explain.bin"
METADATA_KEY = "gen_ensemble.explanation"
# Its own inputs: one user's number in the request, as `[1]`, and the catalog's rows of the items to test.
ASKED_USER = "explain:user"
ASKED_ITEMS = "explain:items"

# The sections. `row` and the group's keys of every user, and for each key whether a table or a vocabulary lacks it.
USERS = "users"
UNKNOWN_KEYS = "unknown keys"
# By list column: the asked user's items.
EXCLUDED = "excluded"
# Whether any source may propose each item.
ELIGIBLE = "eligible"
# By the text of each condition: whether each asked item meets it.
CONDITIONS = "conditions"
# These follow the stage of a source or a ranking, after a colon, as CONDITIONS may.
# A source's has each `item` that it could propose, with its `value`. A ranking's has the asked user's rows.
ORDER = "order"
LATE_CONDITIONS = "late conditions"
COLUMNS = "columns"


@dataclass(frozen=True)
class ExplainLayout:
    # By input: where the served steps show it.
    inputs: dict[str, Probe]
    # By section, column and part (`values`, `null` or `offsets`): the name of an output.
    sections: dict[str, dict[str, dict[str, str]]]
    # The columns that hold times, as nanoseconds.
    times: list[str]
