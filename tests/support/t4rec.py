"""The spec of the Transformers4Rec case."""

from tests.support import CASES

T4REC = CASES / "t4rec"


def t4rec_spec(**top_k):
    return {
        "name": "next",
        "workflow": {"path": str(T4REC / "workflow")},
        "model": {"framework": "pytorch", "path": str(T4REC / "model.pt")},
        "top_k": {"k": 10, "over": "catalog", "item": "item_id", **top_k},
    }
