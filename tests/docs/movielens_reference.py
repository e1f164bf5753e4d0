"""What the four specs of the MovieLens example mean, in plain pandas, for one request at a time."""

import lightgbm
import numpy as np
import pandas as pd

K = 10


def best(scores, k):
    """A stable sort leaves ties in the catalogue's order."""
    return scores.sort_values(ascending=False, kind="stable").head(k)


def cosine(vectors, query):
    return vectors @ query / np.linalg.norm(vectors, axis=1) / np.linalg.norm(query)


class Reference:
    """Each spec has a method of its name, which gives the scores of what ranks, by movie and best first."""

    def __init__(self, folder, ranker=None):
        self.users = pd.read_parquet(folder / "users.parquet").set_index("user_id")
        self.movies = pd.read_parquet(folder / "movies.parquet").set_index("movie_id")
        vectors = self.movies["vector"].dropna()
        self.vectors = pd.DataFrame(np.stack(vectors), vectors.index, dtype="float64")
        self.booster = lightgbm.Booster(model_file=ranker or folder / "ranker.txt")

    def top_ten(self, spec, request):
        ranked = getattr(self, spec)(request).index.tolist()
        fallback = [movie for movie in self.popular(request).index if movie not in ranked]
        return (ranked + fallback)[:K]

    def popular(self, request):
        return best(self._unseen(self.movies["views"], request), K)

    def factors(self, request, k=K):
        if request["user_id"] not in self.users.index:
            return pd.Series(dtype=float)
        return best(self._unseen(self.vectors @ self.users.at[request["user_id"], "user_vector"], request), k)

    def similar(self, request):
        return self._like([request["watching"]], request, K)

    def ranker(self, request):
        if request["user_id"] not in self.users.index:
            return pd.Series(dtype=float)
        rows = self.candidates(request)
        return best(pd.Series(self.booster.predict(rows[self.booster.feature_name()], num_threads=1), rows.index), K)

    def candidates(self, request):
        user = self.users.loc[request["user_id"]]
        sources = {"als": self.factors(request, 100), "similar": self._like(user["recent"], request, 100)}
        rows = self.movies[self.movies.index.isin([*sources["als"].index, *sources["similar"].index])].copy()
        for name, similarities in sources.items():
            rows[f"{name}_similarity"] = similarities.astype("float32")
            rows[f"{name}_rank"] = similarities.rank(method="first", ascending=False)

        recent_genres = self.movies.loc[user["recent"], "genres"].explode()
        liked = set(recent_genres)
        rows["affinity"] = cosine(self.vectors.loc[rows.index], user["user_vector"].astype(float))
        rows["shared_genres"] = rows["genres"].map(lambda own: len(liked.intersection(own)) / len(liked.union(own)))
        rows["genre_repeats"] = rows["first_genre"].map(recent_genres.value_counts()).fillna(0)
        rows["year_gap"] = rows["year"] - user["usual_year"]
        rows["activity"] = user["activity"]
        return rows

    def _like(self, movies, request, k):
        liked = self.vectors[self.vectors.index.isin(movies)]
        if liked.empty:
            return pd.Series(dtype=float)
        return best(self._unseen(cosine(self.vectors, liked.mean()).drop(liked.index), request), k)

    def _unseen(self, scores, request):
        return scores[~scores.index.isin(self.users["seen"].get(request["user_id"], []))]
