"""Encoded partitions, the log density and parameter identification."""
