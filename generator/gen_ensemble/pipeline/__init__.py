"""The one graph of a pipeline: its calls, and how it is cut into steps."""
