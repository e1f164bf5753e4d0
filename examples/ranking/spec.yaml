# Raw candidate rows in, the five best items of each user out.
name: ranker                      # clients call ranker_ens

workflow:
  path: workflow                  # paths are relative to this file

model:
  framework: tensorflow
  path: model                     # a SavedModel whose inputs are named after the workflow's columns
  runtime: native                 # Triton's TensorFlow backend

top_k:
  k: 5
  over: rows                      # each row of a request is one candidate
  group: user_id                  # rank each user's candidates separately
  item: item_id                   # return the ids as they were sent
