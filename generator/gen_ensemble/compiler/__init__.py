"""A spec and its artifacts to a plan, and the plan to an output folder."""
