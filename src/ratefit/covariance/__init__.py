"""Covariance estimators for a converged fit."""
