# Least-squares collocation on piecewise polynomials, over all coordinates at once.
name: collocation
