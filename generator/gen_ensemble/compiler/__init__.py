"""Compiles a spec, proves the result on a sample, and writes it with the files that ship it."""
