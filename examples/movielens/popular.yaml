# The most rated movies that the user has not seen.
name: popular

tables:
  users: {path: users.parquet, key: user_id}
  movies: {path: movies.parquet, key: movie_id}

retrieve:
  item: movie_id
  sources:
    popular: {sort: views, k: 10}
  exclude: [seen]

top_k: {k: 10, over: candidates}
keep: [title]
