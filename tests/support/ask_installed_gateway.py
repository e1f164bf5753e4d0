"""Checks an installed gateway against `predict`. Its arguments are the Criteo example's build, rows and scores.

`scripts/check-packaging` runs it where only gen-ensemble and its `gateway` extra are installed.
"""

import json
import subprocess
import sys
import urllib.request

import numpy as np
import pyarrow.parquet as pq

repository, rows_file, scores_file = sys.argv[1:]
rows = pq.read_table(rows_file).drop_columns("label").to_pylist()
command = [sys.executable, "-m", "gen_ensemble", "--quiet", "gateway", repository, "--port", "0"]
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as gateway:
    try:
        url = gateway.stdout.readline().split()[1]
        # A few rows are converted directly, and many go through Arrow.
        for count in (3, len(rows)):
            with opener.open(f"{url}/v1/deepfm", json.dumps(rows[:count]).encode()) as response:
                scores = [list(result.values()) for result in json.load(response)]
            np.testing.assert_allclose(np.ravel(scores), np.load(scores_file).ravel()[:count], atol=1e-5)
        for route in ("openapi.json", "metrics"):
            assert b"deepfm" in opener.open(f"{url}/{route}").read()
    finally:
        gateway.terminate()
