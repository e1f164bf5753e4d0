# The movies whose factors best match the user's. A stranger gets popular ones.
name: factors

tables:
  users: {path: users.parquet, key: user_id}
  movies: {path: movies.parquet, key: movie_id}

retrieve:
  item: movie_id
  sources:
    als: {query: user_vector, embeddings: {column: vector}, k: 10}
    popular: {sort: views, k: 10}
  exclude: [seen]

top_k: {k: 10, over: candidates, fallback: [popular]}
keep: [title]
