"""Scoring and evaluating files of any size."""
