"""The expression language that stands in for user functions."""
