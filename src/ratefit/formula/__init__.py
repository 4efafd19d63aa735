"""Formula parsing, the model frame and the design specification."""
