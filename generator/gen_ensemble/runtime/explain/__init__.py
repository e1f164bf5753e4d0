"""Tells what became of each item, from a repository alone."""
