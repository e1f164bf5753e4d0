# Quick start: raw Criteo columns in, the ten best rows out. Build it with `gen-ensemble build spec.yaml`.
name: deepfm                      # clients call deepfm_ens
output: .                         # paths are relative to this file

workflow:
  path: examples/criteo/workflow  # written by NVTabular's Workflow.save

model:
  framework: hugectr
  path: examples/criteo/model     # the graph JSON and the saved weights
  runtime: onnx                   # converted, so it runs on a CPU; native uses HugeCTR's own backend
  dense: ["I{1..13}"]             # columns in training order
  sparse: ["C{1..26}"]
  slot_size_array: workflow       # training used the workflow's cardinalities

top_k:
  k: 10
  over: rows                      # each row of a request is one candidate

serving:
  fuse: false                     # three steps to look at; without this they are one, which is faster
