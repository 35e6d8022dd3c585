# soap, but lstsq for affine problems above second order in several coordinates.
name: auto
