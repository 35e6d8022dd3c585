# One trunk network on all coordinates.
name: deeponet
