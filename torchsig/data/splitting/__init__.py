"""Split protocols, and the record of the samples that trained a model."""
