"""Rows of a table, as labelled records."""
