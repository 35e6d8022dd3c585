# Chemistry, inputs over decades: a second-order reaction in a porous slab retreats into a skin under its surface.
domain: {x: [0, L]}
constants: {L: 2e-3, D: 1e-6, bulk: 10}
inputs:
  rate: {range: [0.01, 1000], log: true}
  transfer: {range: [1e-3, 0.1], log: true}
outputs: [c]
equations:
  balance: D * c_xx = rate * c**2
  middle: c_x(0) = 0
  film: D * c_x(L) = transfer * (bulk - c(L))
