"""Cuts the graph into steps, and describes the result for the manifest."""
