"""Crude rates, person-time tables and standardization."""
