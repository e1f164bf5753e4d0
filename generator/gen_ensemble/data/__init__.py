"""The one reader: finds files, reads each format, and settles the types of their columns."""
