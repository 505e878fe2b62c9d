"""Patients' visits, diagnoses and labs, as next-visit samples."""
