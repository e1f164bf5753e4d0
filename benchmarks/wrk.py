"""Many clients at once. `wrk` makes the load, because clients in Python would take the cores from the server."""

import http.client
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import CORES


class Speed(NamedTuple):
    per_second: float
    median_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Endpoint:
    """The clients are spread evenly over its addresses."""

    addresses: Sequence[str]
    path: str
    bodies: Sequence[str]

    def post(self, address: str, body: str) -> Any:
        with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("POST", self.path, body.encode(), {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read().decode()
        if response.status != 200:
            sys.exit(f"{self.path} answered HTTP {response.status}: {answer}")
        return json.loads(answer)

    def load(self, clients: int, seconds: int, scratch: Path) -> Speed:
        """Each client sends its next request as soon as it has an answer. Any answer but 200 ends the benchmark."""
        bodies = scratch / "bodies.jsonl"
        bodies.write_text("\n".join(self.bodies))
        # Each of wrk's threads has one address, and they all have the same number of connections.
        threads = clients if clients % CORES else CORES
        command = ["wrk", f"--threads={threads}", f"--connections={clients}", f"--duration={seconds}", "--timeout=10"]
        command += [f"--script={Path(__file__).with_suffix('.lua')}", f"http://{self.addresses[0]}{self.path}"]
        environment = os.environ | {"BODIES": str(bodies), "ADDRESSES": " ".join(self.addresses)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(f"{self.path} failed with {clients} clients: {result.stderr}")
        # This waits behind the requests that wrk abandoned, which would otherwise run in the next contender's turn.
        for address in self.addresses:
            self.post(address, self.bodies[0])
        return Speed(**json.loads(result.stdout.splitlines()[-1]))
