# One factorisation, for problems that are affine in their inputs and outputs.
name: lstsq
