# More like this: the movies nearest to the one in the request's `watching`.
name: similar

inputs:
  watching: {dtype: int64}

tables:
  users: {path: users.parquet, key: user_id}
  movies: {path: movies.parquet, key: movie_id}

retrieve:
  item: movie_id
  sources:
    similar: {like: watching, embeddings: {column: vector}, metric: cosine, k: 10}
    popular: {sort: views, k: 10}
  exclude: [seen]

top_k: {k: 10, over: candidates, fallback: [popular]}
keep: [title]
