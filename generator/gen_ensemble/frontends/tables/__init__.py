"""Opens the tables that a spec names."""
