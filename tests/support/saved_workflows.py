"""The saved workflows in cases/workflows, and the expressions that stand for their user code."""

import pyarrow.parquet as pq

from tests.support import CASES

WORKFLOWS = CASES / "workflows"
EXPRESSIONS = {
    "23.08-custom-operator": {"Scale_score": "x * 2.5"},
    "23.08-movielens": {"lambda_rating": "x > 3"},
    "23.08-t4r-getting-started": {"filter": "`item_id-count` >= 2"},
    "23.08-t4r-end-to-end": {
        "lambda_timestamp": "to_datetime(x, unit='s')",
        "lambda_event_time": "x.dt.weekday",
        "lambda_weekday": "sin(2 * pi * ((x + 1 + 0.000001) / 7))",
        "ItemAge_timestamp": "maximum((x - itemid_ts_first) / 86400, 0)",
        "filter": "df['item_id-count'] >= 2",
    },
}


def case(name, **workflow):
    rows, expected = (pq.read_table(WORKFLOWS / name / f"{file}.parquet") for file in ("input", "expected"))
    return {"name": "w", "workflow": {"path": str(WORKFLOWS / name / "workflow"), **workflow}}, rows, expected
