"""A Triton model repository on disk: its configs, its manifest, and the checks of both."""
