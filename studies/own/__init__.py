"""Users' own networks and scikit-learn estimators."""
