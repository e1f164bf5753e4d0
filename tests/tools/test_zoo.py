"""The zoo benchmark must tell a wrong answer from a right one."""

import lightgbm
import numpy as np
import pandas as pd
import pytest

from benchmarks.zoo import check, tabulate
from benchmarks.zoo.case import Case, Outcome, Unknown, Verdict, read_verdicts, write_spec

ROWS = pd.DataFrame({"city": pd.Categorical(["Oslo", "Lima"] * 4)})
STRANGERS = pd.DataFrame({"city": pd.Categorical(["Bern"])})


@pytest.mark.parametrize(
    ("error", "unknown", "outcome"),
    [
        (0, "the library's", Outcome.EQUAL),
        (1e-4, "the library's", Outcome.WRONG),
        (np.nan, "the library's", Outcome.WRONG),
        (0, "another", Outcome.WRONG),
        (0, "none", Outcome.WRONG),
    ],
)
def test_verdicts(tmp_path, error, unknown, outcome):
    model = lightgbm.LGBMRegressor(n_estimators=2, min_child_samples=1, verbose=-1).fit(ROWS, [0, 1] * 4)
    model.booster_.save_model(tmp_path / "model.txt")
    spec = write_spec(tmp_path, model={"framework": "lightgbm", "path": "model.txt"})
    answers = model.predict(ROWS)
    answers[-1] += error
    theirs = {"the library's": model.predict(STRANGERS), "another": [9], "none": None}[unknown]
    case = Case(spec, "own file", ROWS, answers, [Unknown(STRANGERS, theirs)])
    assert check.judge(Verdict("LightGBM", "tiny", tmp_path), case).outcome == outcome


def test_a_refusal_keeps_its_reason(tmp_path):
    spec = write_spec(tmp_path, model={"framework": "lightgbm", "path": "absent.txt"})
    Verdict("LightGBM", "tiny", tmp_path / "00", case=Case(spec, "own file", ROWS, [], [])).save()
    check.check(tmp_path)
    (verdict,) = read_verdicts(tmp_path)
    assert verdict.outcome == Outcome.REFUSED
    assert "absent.txt" in verdict.detail


def test_a_library_runs_in_its_own_process_and_a_missing_one_is_reported(tmp_path, capsys):
    verdicts = tabulate(["lightgbm", "absent"], tmp_path)
    assert [verdict.outcome for verdict in verdicts] == [Outcome.EQUAL, Outcome.MISSING]
    assert "| LightGBM | LGBMRanker | own file | equal |" in capsys.readouterr().out
