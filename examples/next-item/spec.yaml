# Raw clicks in, the five likeliest next SKUs of each session out.
name: next_item                   # clients call next_item_ens

workflow:
  path: workflow                  # paths are relative to this file

model:
  framework: pytorch
  path: model.pt                  # TorchScript
  inputs:
    history: {column: item_id_list, pad: 10}  # the argument of forward(), right-padded with zeros

top_k:
  k: 5
  over: catalog                   # each session scores every item
  item: item_id                   # return SKUs, not encoded ids
