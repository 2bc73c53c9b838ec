"""Flash attention for JAX."""
