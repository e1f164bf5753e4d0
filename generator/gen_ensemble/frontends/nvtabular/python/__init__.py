"""Translates a pickled Python function into an expression, by following its bytecode on symbols. None of it is run."""
