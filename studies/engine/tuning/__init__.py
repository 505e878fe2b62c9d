"""Optuna: proposing trials and stopping them."""
