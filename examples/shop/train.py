"""Make the example's artifacts: a fitted NVTabular workflow, two towers, a ranker, two tables and held-out requests."""

import contextlib
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import nvtabular as nvt
import pandas as pd
import torch
from torch import Tensor, nn

HERE = Path(__file__).resolve().parent
SEED = 0
USERS = 500
ITEMS = 400
CATEGORIES = ["books", "camping", "coffee", "cycling", "games", "garden", "kitchen", "music", "running", "tools"]
BRANDS = ["Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Rowan"]
PURCHASES = 12
SAVED_USERS = 100
WIDTH = 16
BATCH = 256
K = 10

Columns = dict[str, Tensor]


class QueryTower(nn.Module):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self.user, self.country = nn.Embedding(sizes["user_id"], WIDTH), nn.Embedding(sizes["country"], WIDTH)
        self.age = nn.Linear(1, WIDTH)

    def forward(self, user_id: Tensor, country: Tensor, age: Tensor) -> Tensor:
        return self.user(user_id) + self.country(country) + self.age(age.unsqueeze(1))


class ItemTower(nn.Module):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self.category, self.brand = nn.Embedding(sizes["category"], WIDTH), nn.Embedding(sizes["brand"], WIDTH)
        self.item = nn.Embedding(sizes["item_id"], WIDTH)

    def forward(self, item_id: Tensor, category: Tensor, brand: Tensor) -> Tensor:
        return self.item(item_id) + self.category(category) + self.brand(brand)


class Ranker(nn.Module):
    """Unlike the towers, it sees the price, and how that suits the user's age."""

    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self.user = nn.Embedding(sizes["user_id"], WIDTH)
        self.category, self.brand = nn.Embedding(sizes["category"], WIDTH), nn.Embedding(sizes["brand"], WIDTH)
        self.fit = nn.Sequential(nn.Linear(2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, user_id: Tensor, age: Tensor, category: Tensor, brand: Tensor, price: Tensor) -> Columns:
        taste = (self.user(user_id) * (self.category(category) + self.brand(brand))).sum(1)
        return {"purchase": torch.sigmoid(taste + self.fit(torch.stack([age, price], 1)).squeeze(1))}


def generate(random: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """The users, the items, and for each user the rows of the items that they bought."""
    users = pd.DataFrame(
        {
            "user_id": np.arange(USERS) + 1001,
            "country": random.choice(["DE", "FR", "JP", "US"], USERS),
            "age": random.integers(18, 70, USERS).astype(np.float32),
        }
    )
    items = pd.DataFrame(
        {
            "item_id": [f"SKU-{item:04d}" for item in range(ITEMS)],
            "category": random.choice(CATEGORIES, ITEMS),
            "brand": random.choice(BRANDS, ITEMS),
            "price": random.lognormal(3, 0.8, ITEMS).round(),
            "stock": random.integers(0, 10, ITEMS),
        }
    )
    # The planted signal: each user likes one category and one brand, and older users buy dearer items.
    liking = 4.0 * (random.choice(CATEGORIES, (USERS, 1)) == items["category"].to_numpy())
    liking += 1.5 * (random.choice(BRANDS, (USERS, 1)) == items["brand"].to_numpy())
    liking -= 2.0 * np.abs(np.log(items["price"].to_numpy()) - 3 - (users[["age"]].to_numpy() - 44) / 20)
    bought = np.argsort(-liking - random.gumbel(size=liking.shape))[:, : PURCHASES + 1]
    return users, items, random.permuted(bought, axis=1)


def fit_workflow(purchases: pd.DataFrame) -> nvt.Workflow:
    categorical = ["user_id", "country", "item_id", "category", "brand"] >> nvt.ops.Categorify()
    age = ["age"] >> nvt.ops.FillMedian() >> nvt.ops.Normalize()
    price = ["price"] >> nvt.ops.LogOp() >> nvt.ops.Normalize()
    return nvt.Workflow(categorical + age + price).fit(nvt.Dataset(purchases, cpu=True))


def call(model: nn.Module, columns: Columns) -> Tensor:
    code = model.forward.__code__
    return model(*(columns[name] for name in code.co_varnames[1 : code.co_argcount]))


def train(models: Iterable[nn.Module], loss: Callable[[Tensor], Tensor], epochs: int, decay: float) -> None:
    """`loss` takes the numbers of some purchases."""
    together = nn.ModuleList(models)
    for layer in together.modules():
        if isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=0.1)
    optimizer = torch.optim.Adam(together.parameters(), lr=1e-2, weight_decay=decay)
    for _ in range(epochs):
        for batch in torch.randperm(USERS * PURCHASES).split(BATCH):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
    together.eval()


def save(model: nn.Module, path: Path) -> None:
    """Save as TorchScript, less the debug records, which hold this machine's paths."""
    torch.jit.script(model).save("model.pt")
    with zipfile.ZipFile("model.pt") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))


def main() -> None:
    torch.manual_seed(SEED)
    torch.set_num_threads(1)  # The order of a parallel sum depends on the number of cores.
    random = np.random.default_rng(SEED)
    users, items, bought = generate(random)
    past, following, skus = bought[:, :-1], bought[:, -1], items["item_id"].to_numpy()
    # Row u * ITEMS + i is user u with item i.
    pairs, buyers = users.merge(items, how="cross"), np.arange(USERS).repeat(PURCHASES)
    purchases = torch.tensor(buyers * ITEMS + past.ravel())

    # NVTabular pickles the paths it is given, so give it relative ones.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        workflow = fit_workflow(pairs.iloc[purchases].reset_index(drop=True))
        frame = workflow.transform(nvt.Dataset(pairs, cpu=True)).compute().astype({"age": "f4", "price": "f4"})
        encoded = {name: torch.tensor(frame[name].to_numpy()) for name in frame}
        sizes = {name: size for name, (size, _) in nvt.ops.get_embedding_sizes(workflow).items()}
        query, item, ranker = QueryTower(sizes), ItemTower(sizes), Ranker(sizes)

        def rows(chosen: Tensor) -> Columns:
            return {name: column[chosen] for name, column in encoded.items()}

        def in_batch_softmax(batch: Tensor) -> Tensor:
            columns = rows(purchases[batch])
            return nn.functional.cross_entropy(call(query, columns) @ call(item, columns).T, torch.arange(len(batch)))

        def against_random_items(batch: Tensor) -> Tensor:
            others = (purchases[batch] // ITEMS * ITEMS).repeat(4) + torch.randint(ITEMS, (4 * len(batch),))
            scores = call(ranker, rows(torch.cat([purchases[batch], others])))["purchase"]
            return nn.functional.binary_cross_entropy(scores, (torch.arange(len(scores)) < len(batch)).float())

        train([query, item], in_batch_softmax, epochs=20, decay=2e-3)
        train([ranker], against_random_items, epochs=20, decay=1e-4)
        for name, model in {"query_tower": query, "item_tower": item, "ranker": ranker}.items():
            save(model, HERE / f"{name}.pt")
        workflow.save("workflow")
        shutil.rmtree(HERE / "workflow", ignore_errors=True)
        shutil.copytree("workflow", HERE / "workflow")

    users.assign(bought=list(skus[past])).to_parquet(HERE / "users.parquet", index=False)
    items.to_parquet(HERE / "items.parquet", index=False)
    requests = users[["user_id"]].assign(
        budget=random.choice([20.0, 50.0, 100.0], USERS),
        offers=list(random.choice(skus, (USERS, 3))),
        next_item=skus[following],
    )

    # What spec.yaml describes, in plain PyTorch and pandas.
    with torch.no_grad():
        pairs["similarity"] = (call(query, encoded) * call(item, encoded)).sum(1)
        pairs["purchase"] = call(ranker, encoded)["purchase"]
    eligible = pairs.drop(index=purchases.numpy()).query("stock > 0")
    candidates = eligible.sort_values("similarity", ascending=False, kind="stable").groupby("user_id").head(50)
    ranked = candidates.sort_index().sort_values("purchase", ascending=False, kind="stable")
    best = ranked.groupby(["user_id", "brand"]).head(3).groupby("user_id").head(K)
    requests["expected"] = best.groupby("user_id")["item_id"].agg(list).to_numpy()
    requests[:SAVED_USERS].to_parquet(HERE / "rows.parquet", index=False)
    for name, chosen in {"50 candidates": candidates, f"best {K}": best}.items():
        hits = len(chosen.merge(requests, left_on=["user_id", "item_id"], right_on=["user_id", "next_item"]))
        print(f"The held-out purchase is among the {name} for {hits / USERS:.3f} of {USERS} users")


if __name__ == "__main__":
    main()
