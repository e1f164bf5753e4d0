name: deepfm
workflow: {path: ../criteo/workflow}
model:
  framework: hugectr
  path: ../criteo/model
  runtime: onnx
  dense: ["I{1..13}"]
  sparse: ["C{1..26}"]
  slot_size_array: workflow
inputs: {"*": {dtype: int32}}
