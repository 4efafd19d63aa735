"""A model's posterior in the form that the samplers take: its density, modes and reparameterization."""
