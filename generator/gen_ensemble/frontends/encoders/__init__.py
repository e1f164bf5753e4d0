"""The spec's `encoders`, which do a workflow's job with vocabulary files and expressions."""
