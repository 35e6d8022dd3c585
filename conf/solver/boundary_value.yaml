# Gauss collocation with Newton's method and a mesh for each case, for problems in one coordinate.
name: boundary_value
