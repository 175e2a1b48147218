"""The fitted model as one module, its preprocessing and its checkpoints."""
