"""The table that describes a cohort in a paper."""
