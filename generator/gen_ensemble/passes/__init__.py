"""Rewrites a plan into one that gives the same answers with less work."""
