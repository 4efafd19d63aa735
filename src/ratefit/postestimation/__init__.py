"""Predictions, contrasts, tests, model comparison, residuals and findings."""
