"""Metrics, figures, TensorBoard and reports."""
