"""Benchmarks on a real Triton. The figures and the method are in docs/reference/benchmarks.md."""
