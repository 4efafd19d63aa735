"""The design matrix as an operator, and factorizations of the information matrix."""
