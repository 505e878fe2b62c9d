"""A cohort's counts and quartiles, with small cells hidden."""
