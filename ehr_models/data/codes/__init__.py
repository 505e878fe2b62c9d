"""Diagnosis codes and their systems."""
