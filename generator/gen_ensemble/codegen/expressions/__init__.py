"""The expression language: `parse` reads text into a `tree`, and `compile` turns a tree into a column."""
