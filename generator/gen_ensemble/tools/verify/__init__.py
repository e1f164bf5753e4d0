"""Proof that a repository serves what was trained."""
