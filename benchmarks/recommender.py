"""A user id in and ten items out through Triton, against its own parts and against NVTabular, Faiss and PyTorch."""

import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import nvtabular as nvt
import onnxruntime
import pandas as pd
import psutil
import torch
from merlin.dag.ops.subgraph import Subgraph
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from benchmarks import report
from benchmarks.common import Figure
from benchmarks.contenders import add_floor, add_ours
from benchmarks.load import Connection, prepare, take_turns
from benchmarks.search import K, compiled
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import Vectors
from gen_ensemble.data.columns import Array
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session
from gen_ensemble.runtime.server import Server

USERS, ITEMS, WIDTH, SEEN, BEST, PER_BRAND = 100_000, 100_000, 64, 20, 10, 2
REQUESTS, ROUNDS = 64, 12
FLOOR, PARTS, LIBRARIES = "no-op floor", "models and search alone", "NVTabular, Faiss and PyTorch"
LAYOUTS = {"fused": True, "five steps": False}


class Side(nn.Module):
    """Three ids and a number."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.first, self.second, self.third = (nn.Embedding(size, 32) for size in sizes)

    def forward(self, first: Tensor, second: Tensor, third: Tensor, number: Tensor) -> Tensor:
        return torch.cat([self.first(first), self.second(second), self.third(third), number.unsqueeze(1)], 1)


def layers(sides: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(97 * sides, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, outputs))


class QueryTower(nn.Module):
    def __init__(self, user: Side) -> None:
        super().__init__()
        self.user, self.layers = user, layers(1, WIDTH)

    def forward(self, user_id: Tensor, country: Tensor, segment: Tensor, age: Tensor) -> Tensor:
        return self.layers(self.user(user_id, country, segment, age))


class Ranker(nn.Module):
    def __init__(self, user: Side, item: Side) -> None:
        super().__init__()
        self.user, self.item, self.layers = user, item, layers(2, 1)

    def forward(
        self,
        user_id: Tensor,
        country: Tensor,
        segment: Tensor,
        age: Tensor,
        item_id: Tensor,
        category: Tensor,
        brand: Tensor,
        price: Tensor,
    ) -> Tensor:
        both = [self.user(user_id, country, segment, age), self.item(item_id, category, brand, price)]
        return torch.sigmoid(self.layers(torch.cat(both, 1)))


def tensors(frame: pd.DataFrame) -> dict[str, Tensor]:
    return {name: torch.tensor(one.to_numpy("f4" if one.dtype.kind == "f" else "i8")) for name, one in frame.items()}


class Shop:
    """Saves its artifacts, and recommends with the original libraries. The weights are random."""

    def __init__(self, scratch: Path) -> None:
        rng, ops = np.random.default_rng(0), nvt.ops
        torch.manual_seed(0)
        users = pd.DataFrame({"user_id": rng.permutation(USERS) * 7 + 10**6, "age": rng.uniform(18, 80, USERS)})
        users = users.assign(country=rng.integers(50, size=USERS), segment=rng.integers(200, size=USERS))
        items = pd.DataFrame({"item_id": rng.permutation(ITEMS) * 3 + 10**7, "price": rng.lognormal(3, 1, ITEMS)})
        items = items.assign(category=rng.integers(300, size=ITEMS), brand=rng.integers(1000, size=ITEMS))
        items["stock"] = rng.integers(20, size=ITEMS)
        users.to_parquet(scratch / "users.parquet")
        items.to_parquet(scratch / "items.parquet")

        user_ids, item_ids = ["user_id", "country", "segment"], ["item_id", "category", "brand"]
        user = (user_ids >> ops.Categorify(out_path=str(scratch / "user"))) + (["age"] >> ops.Normalize())
        item = item_ids >> ops.Categorify(out_path=str(scratch / "item"))
        item += ["price"] >> ops.LogOp() >> ops.Normalize()
        workflow = nvt.Workflow(Subgraph("user", user) + Subgraph("item", item))
        workflow.fit(nvt.Dataset(users.join(items), cpu=True))
        self._user_workflow, self._item_workflow = map(workflow.get_subworkflow, ("user", "item"))
        encoded = tensors(self._item_workflow.transform(items.copy()))
        workflow.save(str(scratch / "workflow"))

        user_side, item_side = Side([USERS + 3, 53, 203]), Side([ITEMS + 3, 303, 1003])
        self._tower = torch.jit.script(QueryTower(user_side).eval())
        self._ranker = torch.jit.script(Ranker(user_side, item_side).eval())
        self._tower.save(scratch / "tower.pt")
        self._ranker.save(scratch / "ranker.pt")
        vectors = layers(1, WIDTH)(item_side(*(encoded[name] for name in (*item_ids, "price"))))
        vectors = nn.functional.normalize(vectors - vectors.mean(0)).numpy()
        items[["item_id"]].assign(embedding=list(vectors)).to_parquet(scratch / "embeddings.parquet")

        self.users = users.set_index("user_id", drop=False)
        self._items, self.vectors = items[items["stock"] > 0], vectors[items["stock"] > 0]
        self._index = faiss.IndexFlatIP(WIDTH)
        self._index.add(self.vectors)
        # What the last recommendation gave the tower, the index and the ranker.
        self.fed: tuple[Any, ...] = ()

    def recommend(self, user_id: int, seen: Array) -> Array:
        user = tensors(self._user_workflow.transform(self.users.loc[[user_id]].reset_index(drop=True)))
        query = self._tower(**user).numpy()
        found = self._items.iloc[self._index.search(query, K + len(seen))[1][0]]
        found = found[~found["item_id"].isin(seen)][:K].reset_index(drop=True)
        pairs = {name: one.repeat(K) for name, one in user.items()}
        pairs |= tensors(self._item_workflow.transform(found.copy()))
        ranked = found.iloc[np.argsort(-self._ranker(**pairs).numpy().ravel())]
        self.fed = (user, query, pairs)
        return ranked.groupby("brand").head(PER_BRAND)["item_id"].to_numpy()[:BEST]


def spec_of(name: str, fuse: bool) -> dict[str, Any]:
    tower, ranker = ({"framework": "pytorch", "path": f"{one}.pt", "runtime": "onnx"} for one in ("tower", "ranker"))
    return {
        "name": name,
        "workflow": {"path": "workflow"},
        "tables": {f"{one}s": {"path": f"{one}s.parquet", "key": f"{one}_id"} for one in ("user", "item")},
        "retrieve": {
            "item": "item_id",
            "sources": {"taste": {"model": tower, "embeddings": "embeddings.parquet", "k": K}},
            "exclude": ["seen"],
            "where": "stock > 0",
        },
        "model": ranker,
        "top_k": {"k": BEST, "over": "candidates", "max_per": {"brand": PER_BRAND}},
        "serving": {"fuse": fuse, "model": {"threads": 1}},
    }


def parts_alone(repository: Path, shop: Shop, fed: Sequence[tuple[Any, ...]]) -> list[Callable[[], object]]:
    """For each request, the two converted models and a search without filters, on inputs that are ready."""
    options, search = (
        onnxruntime.SessionOptions(),
        compiled(Exact(Vectors(shop.vectors, np.arange(len(shop.vectors)), "dot"))),
    )
    options.intra_op_num_threads = 1
    order = ["user_id", "country", "segment", "age", "item_id", "category", "brand", "price"]
    tower, ranker = (
        onnxruntime.InferenceSession(repository / step / "1/model.onnx", options)
        for step in ("five_steps_query_taste", "five_steps")
    )

    def one(user: dict[str, Tensor], query: Array, pairs: dict[str, Tensor]) -> Callable[[], object]:
        first, second = (
            {own.name: given[name].numpy() for own, name in zip(session.get_inputs(), order, strict=False)}
            for session, given in ((tower, user), (ranker, pairs))
        )
        return lambda: (tower.run(None, first), search(query), ranker.run(None, second))

    return list(itertools.starmap(one, fed))


def timed(actions: Sequence[Callable[[], object]]) -> Iterator[float]:
    for action in itertools.cycle(actions):
        start = time.perf_counter()
        action()
        yield time.perf_counter() - start


def metered(stream: Iterator[float], spent: list[float]) -> Iterator[float]:
    """Also notes each request's CPU time, here and in the server. A busy machine disturbs that less than latency."""
    # Linux's id for the CPU clock of a process, as from `clock_getcpuclockid`.
    clocks = [~child.pid << 3 | 2 for child in psutil.Process().children(recursive=True)]
    while True:
        theirs, ours = sum(map(time.clock_gettime, clocks)), time.process_time()
        seconds = next(stream)
        spent.append(time.process_time() - ours + sum(map(time.clock_gettime, clocks)) - theirs)
        yield seconds


@torch.no_grad()
def compare(scratch: Path) -> tuple[report.Latencies, report.Latencies]:
    """Each contender's latencies, and its CPU times."""
    shop, repository, rng = Shop(scratch), scratch / "models", np.random.default_rng(1)
    # Half of what each user has seen would have been recommended.
    asked = [
        (user, np.append(shop.recommend(user, np.array([], int)), rng.integers(ITEMS, size=SEEN - BEST) * 3 + 10**7))
        for user in rng.choice(shop.users["user_id"], REQUESTS)
    ]
    expected, fed = zip(*((shop.recommend(*one), shop.fed) for one in asked), strict=True)
    served = [
        add_ours(repository, spec_of(label.replace(" ", "_"), fuse), scratch, label) for label, fuse in LAYOUTS.items()
    ]
    sent = [
        {"user_id": np.array([[user]]), "seen__values": seen, "seen__offsets": np.array([0, len(seen)], np.int32)}
        for user, seen in asked
    ]
    requests = {
        one.label: [prepare(one.model, own) for own in sent] for one in (*served, add_floor(repository, served[0]))
    }
    with Server(repository) as server, closing(Connection(server.http)) as connection:
        for label in LAYOUTS:
            if not np.array_equal([connection.infer(one)["item_ids"][0] for one in requests[label]], expected):
                sys.exit(f"{label} recommends other items than {LIBRARIES}")
        streams: dict[str, Iterator[float]] = {
            label: map(connection.seconds, itertools.cycle(own)) for label, own in requests.items()
        }
        streams[PARTS] = timed(parts_alone(repository, shop, fed))
        whole = open_session(str(repository / "fused/1/model.onnx"), threads=1)
        streams["fused, without a server"] = timed([functools.partial(whole.run, None, one) for one in sent])
        streams[LIBRARIES] = timed([functools.partial(shop.recommend, *one) for one in asked])
        spent: dict[str, list[float]] = {label: [] for label in streams}
        return take_turns({label: metered(one, spent[label]) for label, one in streams.items()}, ROUNDS), spent


def run(scratch: Path) -> Iterator[Figure]:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        latencies, spent = compare(scratch)
    print(report.table({1: latencies}, baseline=FLOOR), end="\n\n")
    medians = (f"{label} {np.median(own) * 1e3:.2f}" for label, own in spent.items())
    print(f"Median CPU time, ms: {'; '.join(medians)}.\n")
    least = np.median(latencies[PARTS]) + np.median(latencies[FLOOR])
    for label in LAYOUTS:
        ratio = np.median(latencies[label]) / least
        yield Figure(f"Recommender, {label}: times the floor plus its models and search", ratio, at_most=1.3)
        yield Figure(
            f"Recommender, {label}: times faster than {LIBRARIES}",
            report.ratio(latencies, LIBRARIES, label),
            at_least=20,
        )
