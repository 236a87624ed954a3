"""Gradient reduction, compression and image losses for data-parallel JAX."""
