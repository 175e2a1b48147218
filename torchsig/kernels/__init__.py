"""Compiled kernels for the few general operations that torch runs slowly. They are independent of any descriptor."""
