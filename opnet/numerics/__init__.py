"""Numerical methods that know no PDE."""
