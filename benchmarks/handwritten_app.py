"""The shop's recommender as a team would write it by hand. Each uvicorn worker runs it in the folder of its files."""

from collections import Counter

import faiss
import numpy as np
import onnxruntime
from fastapi import FastAPI
from pydantic import BaseModel

CANDIDATES, BEST, PER_BRAND = 100, 10, 2


class Visit(BaseModel):
    user_id: int
    seen: list[int]


class Recommendation(BaseModel):
    item_ids: list[int]
    scores: list[float]


def open_model(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


# The features were encoded in advance, and the items that are out of stock were dropped.
user_features = dict(np.load("user_features.npz"))
item_features = dict(np.load("item_features.npz"))
user_rows = {user_id: row for row, user_id in enumerate(np.load("user_ids.npy").tolist())}
item_ids = np.load("item_ids.npy")
brands = np.load("brands.npy")
index = faiss.read_index("items.faiss")
tower = open_model("tower.onnx")
ranker = open_model("ranker.onnx")
app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})


# It is `async` to stay on the worker's own thread: with a worker for each core, a thread pool would only add cost.
@app.post("/recommend")
async def recommend(visit: Visit) -> Recommendation:
    row = user_rows[visit.user_id]
    user = {name: values[row : row + 1] for name, values in user_features.items()}
    (query,) = tower.run(None, user)

    nearest = index.search(query, CANDIDATES + len(visit.seen))[1][0]
    seen = set(visit.seen)
    unseen = [item not in seen for item in item_ids[nearest].tolist()]
    candidates = nearest[unseen][:CANDIDATES]

    pairs = {name: values.repeat(len(candidates)) for name, values in user.items()}
    pairs |= {name: values[candidates] for name, values in item_features.items()}
    scores = ranker.run(None, pairs)[0].ravel()

    best = best_places(scores, brands[candidates].tolist())
    return Recommendation(item_ids=item_ids[candidates[best]].tolist(), scores=scores[best].tolist())


def best_places(scores: np.ndarray, brand_of: list[int]) -> list[int]:
    places = []
    counts = Counter[int]()
    for place in np.argsort(-scores).tolist():
        counts[brand_of[place]] += 1
        if counts[brand_of[place]] <= PER_BRAND:
            places.append(place)
        if len(places) == BEST:
            break
    return places
