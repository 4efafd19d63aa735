"""Posterior samplers, their adaptation and convergence diagnostics."""
