"""Newton's method, the Laplace approximation and generalized estimating equations."""
