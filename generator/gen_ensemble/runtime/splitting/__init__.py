"""Splits rows into requests, so that the answers are those that one request of unlimited size would give.

`parts` cuts an input of any size into parts that fit in memory, and `requests` cuts a table into requests. Both keep
the rules in `constraints`. If the pipeline still finds a request too large, `retry` lowers the limits and starts again.
"""
