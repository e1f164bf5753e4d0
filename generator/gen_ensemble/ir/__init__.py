"""The logical plan, and the expression trees in it."""
