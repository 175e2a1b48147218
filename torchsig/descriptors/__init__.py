"""Compositions of layers that map images to named feature vectors."""
