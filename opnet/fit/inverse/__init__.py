"""Inverse problems: unknown numbers and functions, fitted to readings."""
