"""The parts of ipdm_experiments.py."""
