# Structures: a steel cantilever that tapers to half its depth, under a spread load and a force at its tip.
domain: {x: [0, L]}
constants: {L: 4, E: 2.1e11, I: 8.4e-5, taper: 0.5}
inputs:
  load: {over: [x], sensors: 81, family: gaussian_process, length: 0.8, std: 1500, mean: 4000}
  force: {range: [0, 1e4]}
outputs: [w, M]
equations:
  bending: M = E * I * (1 - taper * x / L)**3 * w_xx
  balance: M_xx = load(x)
  held: w(0) = 0
  level: w_x(0) = 0
  free: M(L) = 0
  shear: M_x(L) = -force
