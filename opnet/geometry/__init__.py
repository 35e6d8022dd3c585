"""Domains, their regions, and the points and weights that integrate over those."""
