# Piecewise Chebyshev polynomials, as fine as the solution needs.
name: chebyshev
_target_: opnet.model.features.chebyshev
