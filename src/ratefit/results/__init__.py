"""`Fit` and `Posterior` as immutable data."""
