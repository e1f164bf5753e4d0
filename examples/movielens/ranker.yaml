# Two sources propose movies, and LightGBM ranks them. A stranger gets popular ones.
name: ranker

tables:
  users: {path: users.parquet, key: user_id}
  movies: {path: movies.parquet, key: movie_id}
  # The same movies, for each id in the user's list `recent`. This gives `recent_genres`.
  recent_movies: {path: movies.parquet, key: movie_id, by: recent, prefix: recent_}

retrieve:
  item: movie_id
  sources:
    als: {query: user_vector, embeddings: {column: vector}, k: 100}
    similar: {like: recent, embeddings: {column: vector}, metric: cosine, k: 100}
    popular: {sort: views, k: 10}
  exclude: [seen]

features:
  affinity: cosine(user_vector, vector)
  shared_genres: jaccard(genres, recent_genres)
  genre_repeats: list_count(recent_genres, first_genre)
  year_gap: year - usual_year

# It reads these features, the tables' columns and the sources' similarities and ranks, all by name.
model: {framework: lightgbm, path: ranker.txt}

top_k: {k: 10, over: candidates, fallback: [popular]}
keep: [title]
