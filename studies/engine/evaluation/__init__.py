"""Arms, seeds and intervals: one pipeline for searches, tables and experiments."""
