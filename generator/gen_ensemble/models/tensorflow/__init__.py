"""TensorFlow and Keras models, and their conversion to ONNX."""
