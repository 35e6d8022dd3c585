# Finance: a bond with t years to run costs exp(A - B r) when the rate r follows Cox, Ingersoll and Ross.
domain: {t: [0, 30]}
inputs:
  kappa: {range: [0.1, 0.6]}
  theta: {range: [0.02, 0.06]}
  sigma: {range: [0.05, 0.2]}
outputs: [A, B]
equations:
  - B_t = 1 - kappa * B - 0.5 * sigma**2 * B**2
  - A_t = -kappa * theta * B
  - A(0) = 0
  - B(0) = 0
