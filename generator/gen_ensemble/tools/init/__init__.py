"""Drafts a spec from the artifacts in a folder."""
