"""KL divergence from the source."""
