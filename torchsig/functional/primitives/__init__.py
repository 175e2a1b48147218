"""General operations from which the transforms are composed, and their dispatch to CPU kernels."""
