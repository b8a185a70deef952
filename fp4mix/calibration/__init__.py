"""Samples, the layer-by-layer forward pass, and its statistics."""
