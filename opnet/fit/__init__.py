"""The loss terms and the ways to fit an operator."""
