# The shop of spec.yaml, with its users and its stock in Feast. live/start runs that store.
name: shop

workflow:
  path: workflow

tables:
  users:
    key: user_id
    feast:
      url: http://127.0.0.1:6566
      features: ["users:country", "users:age", "users:bought"]
      types: {country: string, age: float32, bought: [string]}
      max_age: none               # the view's ttl, such as 7d
      timeout_ms: 2000
  items: {path: items.parquet, key: item_id, columns: [category, brand, price]}  # the catalogue
  stock:                          # read for the candidates only
    key: item_id
    feast:
      url: http://127.0.0.1:6566
      features: ["stock:stock"]
      types: {stock: int64}
      max_age: none
      timeout_ms: 2000

retrieve:
  item: item_id
  sources:
    taste:
      model: {framework: pytorch, path: query_tower.pt, runtime: onnx}
      item_model: {framework: pytorch, path: item_tower.pt, runtime: onnx}
      k: 400                      # every item, as a `where` on a live column needs
  exclude: [bought]
  where: stock > 0

model: {framework: pytorch, path: ranker.pt, runtime: onnx}

top_k:
  k: 10
  over: candidates
  max_per: {brand: 3}
