"""The parts of `studies/mplite_table.py`."""
