"""Writes this folder, so that the tests need no other Python.

Run it as `python -m tests.cases.bytecode.generate PYTHON3.8 ... PYTHON3.13`.
Those Pythons need no packages. They borrow this one's cloudpickle, which stores a module by its name alone.
"""

import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle

from tests.support import CASES, random_functions

FOLDER, SEEDS = CASES / "bytecode", range(200)
# What a random function lacks. Each of these must be translated.
CONSTRUCTS = [
    "class Base:\n    def of(self, v):\n        return v * self.k\nclass Own(Base):\n    k = 3\n    def of(self, v):\n        return super().of(v) + super(Own, self).of(1)\nown = Own()\ndef f(col, df):\n    return own.of(col)\n",
    "def f(col, df):\n    for k in (1, 2):\n        with np.errstate(all='ignore') as _:\n            if k == 2:\n                return col / k\n",
    "def f(col, df):\n    total = col\n    def add(k):\n        nonlocal total\n        total = total + k\n    [add(k) for k in EDGES]\n    return total\n",
    "def f(col, df):\n    k = 7\n    adders = [lambda z: z + k for k in EDGES]\n    return adders[0](col) * k\n",
    "def f(col, df):\n    return sum([col * i + j for i in range(3) for j in {*EDGES[:1], *(4,)} if i != 1])\n",
    "def f(col, df):\n    import numpy\n    from math import pi\n    k = {**SCALES, 'b': +pi}\n    del k['a']\n    p = [1, 2, 3]\n    p[1:] = [5]\n    assert len(k) == 1, 'one'\n    return numpy.abs(col) * k['b'] + p[-1]\n",
    "def powers(v):\n    yield v\n    if v > 1:\n        yield v * v\ndef f(col, df):\n    return col.apply(lambda v: sum(powers(v)))\n",
    "def one(v: float, *rest: int, **named: int) -> str:\n    if v == 3:\n        raise ValueError(f'{v!r} and {v:.2f}')\n    return f'{int(v > 1):02d}{len(rest)!s}'\ndef f(col, df):\n    return col.apply(one)\n",
    "def f(col, df):\n    v = 5\n    return pd.Series([v + k if v > k else -1 for v, k in zip(col, df.tiny)]) + v\n",
    # Long enough for jumps and constants whose numbers take two bytes.
    "def one(v):\n    for k in (1, 2):\n        if v > k:\n" + "".join(f"            v = v + {n}.5\n" for n in range(270)) + "    return v\ndef f(col, df):\n    return col.apply(one)\n",
]  # fmt: skip
# Each is refused at the line that has the comment.
REFUSED = [
    "def f(col, df):\n    a = col + 1\n\n    b = a.mean()  # here\n    return a - b\n",
    "def f(col, df):\n    return (\n        col\n        + col.cumsum()  # here\n        + 1\n    )\n",
    "def f(col, df):\n    a = col\n" + "\n" * 300 + "    for k in EDGES:\n        a = a + k\n    print(a)  # here\n    return a\n",
    "def f(col, df):\n    k = 0\n    while k < 3:\n        if k == 2:\n            col = col.rank()  # here\n" + "\n" * 140 + "        k += 1\n    return col\n",
    "def one(v):\n    if v > 0:\n        return 1\n    return np.random.rand()  # here\ndef f(col, df):\n    return col.apply(one)\n",
    "def f(col, df):\n    parts = [\n        col.shift(k)  # here\n        for k in (1, 2)\n    ]\n    return parts[0]\n",
    "def f(col, df):\n    total = 0\n    return [total := total + v for v in col]  # here\n",
    "def f(col, df):\n    return [v for v in col if v > 0]  # here\n",
    "def f(col, df):\n    seen = []\n    return [seen.append(v) or len(seen) for v in col]  # here\n",
    "def f(col, df):  # here\n    try:\n        return col + 1\n    except ValueError:\n        return col\n",
    "def f(col, df):  # here\n    try:\n        return col + 1\n    finally:\n        col = 2\n",
    "def f(col, df):\n    a = df.u\n    b = a * a  # here\n    return b\n",
]  # fmt: skip
_PICKLER = """
import json, sys, types, warnings
import cloudpickle
warnings.simplefilter("ignore")
sys.modules.update({name: types.ModuleType(name) for name in ("numpy", "pandas")})
functions = []
for source in json.load(sys.stdin):
    names = {"__name__": "__main__", "__file__": "features.py"}
    exec(compile(source, "features.py", "exec"), names)
    functions.append(names["f"])
sys.stdout.buffer.write(cloudpickle.dumps(("%d.%d" % sys.version_info[:2], functions)))
"""


def freeze(pythons):
    kinds = {"random": list(map(random_functions.source, SEEDS)), "constructs": CONSTRUCTS, "refused": REFUSED}
    cases = [
        {"kind": kind, "column": random_functions.own_column(place) if kind == "random" else "n", "source": random_functions.PRELUDE + source}
        for kind, sources in kinds.items()
        for place, source in enumerate(sources)
    ]  # fmt: skip
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "functions.json.xz").write_bytes(lzma.compress(json.dumps(cases).encode()))
    sources = json.dumps([case["source"] for case in cases]).encode()
    with tempfile.TemporaryDirectory() as borrowed:
        shutil.copytree(Path(cloudpickle.__file__).parent, Path(borrowed, "cloudpickle"))
        environment = os.environ | {"PYTHONPATH": borrowed, "PYTHONHASHSEED": "0"}
        for python in pythons:
            pickled = subprocess.check_output([python, "-c", _PICKLER], input=sources, env=environment)
            version = subprocess.check_output([python, "--version"], text=True).split()[1].rpartition(".")[0]
            (FOLDER / f"{version}.pickle.xz").write_bytes(lzma.compress(pickled))


if __name__ == "__main__":
    freeze(sys.argv[1:])
