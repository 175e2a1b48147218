"""Atomic writing of outputs under a lock, with backups of replaced files."""
