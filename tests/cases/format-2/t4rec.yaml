name: next
workflow: {path: ../t4rec/workflow}
model: {framework: pytorch, path: ../t4rec/model.pt}
top_k: {k: 10, over: catalog, item: item_id}
