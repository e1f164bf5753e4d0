"""Shipping a built repository."""
