"""What a repository computes on the way to its answer, and where that can be seen."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

WORKFLOW = "workflow"
MODEL = "model"
# With `retrieve`. A user goes by their number in the request, and an item by its row of the catalogue.
CATALOG_STAGE = "catalogue"
CANDIDATES = "candidates"
FEATURES = "candidates' features"
# What an item model takes. Only a build computes it.
ITEM_FEATURES = "item features"
# Followed by a source's name: its model's vector for each user, and the pairs that it proposes.
QUERY = "query"
SOURCE = "source"
# Followed by the name of a source whose `where` reads its own columns: its first `k`, before that applies.
UNFILTERED = "unfiltered"
# What `top_k` knows of each row that it ranks.
RANKED = "ranked"
# The same for `retrieve.shortlist`, and the outputs of its model.
SHORTLIST = "shortlist"
SHORTLIST_MODEL = "shortlist_model"
SHORTLIST_FEATURES = f"{SHORTLIST_MODEL} features"
# The candidates that go on from the shortlist.
SHORTLISTED = "shortlisted"
# Followed by a table's name: its key, and those of its columns that are served as they are.
TABLE = "table"


class Probe(NamedTuple):
    # Empty for a tensor of the request.
    step: str
    # An output of that step, or a value inside its ONNX graph.
    tensor: str


@dataclass(frozen=True)
class Stage:
    name: str
    # Each column's `values`, and its `null` and `offsets` where it has them.
    columns: dict[str, dict[str, Probe]]
