"""Reads the item vectors of a spec's sources, and plans the retrieval."""
