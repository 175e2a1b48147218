"""Metrics, confidence intervals, charts and the base report, shared by every task."""
