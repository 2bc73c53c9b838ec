"""JAX's transformations of a call: derivatives, vmap and lowering."""
