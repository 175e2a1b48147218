"""The figures of the ``inspect`` command: descriptor stages, evidence maps and per-region predictions."""
