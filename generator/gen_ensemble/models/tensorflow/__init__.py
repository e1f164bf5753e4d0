"""Serves TensorFlow and Keras models, either on Triton's `tensorflow` backend or converted to ONNX.

tf2onnx does most of a conversion (`convert.py`). Operations that it lacks or gets wrong have lowerings of our own, in
`corrections`, `counting`, `encoding`, `ragged` and `sparse`, and `splice.py` puts those into its result.
"""
