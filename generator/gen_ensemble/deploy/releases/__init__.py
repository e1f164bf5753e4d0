"""Changing what a running server answers with: `publish` and `rollback`."""
