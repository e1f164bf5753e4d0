"""The expression language as trees, and its parser."""
