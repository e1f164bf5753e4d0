"""Describes a repository, a spec or a workflow."""
