# The quick start on HugeCTR's own Triton backend, which needs a GPU and a Merlin image.
name: deepfm
output: ../../build/criteo-native

workflow:
  path: workflow

model:
  framework: hugectr
  path: model
  runtime: native
  dense: ["I{1..13}"]
  sparse: ["C{1..26}"]
  slot_size_array: workflow

top_k:
  k: 10
  over: rows
