# Each basis function is a product of one small network per coordinate.
name: separable
