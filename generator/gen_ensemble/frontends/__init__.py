"""Turns a spec and its artifacts into a plan."""
