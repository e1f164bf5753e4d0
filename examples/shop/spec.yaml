# A user id in, the ten best items for that user out.
name: shop                        # clients call shop_ens

workflow:
  path: workflow                  # one workflow feeds all three models

tables:
  users: {path: users.parquet, key: user_id}
  items: {path: items.parquet, key: item_id}  # the catalogue

retrieve:
  item: item_id
  sources:
    taste:
      model: {framework: pytorch, path: query_tower.pt, runtime: onnx}
      item_model: {framework: pytorch, path: item_tower.pt, runtime: onnx}
      k: 50                       # candidates for each user
  exclude: [bought]               # a list column of users.parquet
  where: stock > 0

model: {framework: pytorch, path: ranker.pt, runtime: onnx}

top_k:
  k: 10
  over: candidates
  max_per: {brand: 3}
