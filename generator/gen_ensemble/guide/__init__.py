"""Drafting a spec, and showing what a spec, repository or workflow holds."""
