"""Exact inference: bucket elimination over semirings, and the queries that compose from it."""
