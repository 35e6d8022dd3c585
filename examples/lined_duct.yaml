# Acoustics: the complex pressure a + ib at 500 Hz in a duct, between a vibrating panel and an absorber.
domain: {x: [0, L], y: [0, W]}
constants: {L: 1.2, W: 0.5, rho: 1.204, c: 343, omega: 2 * pi * 500, kappa: omega / c, impedance: 2}
inputs:
  panel: {over: [y], sensors: 41, family: cosine, modes: 4, amplitude: 1e-3 / k, mean: 2e-3}
outputs: [a, b]
equations:
  - a_xx + a_yy + kappa**2 * a = 0
  - b_xx + b_yy + kappa**2 * b = 0
  - a_x(0, y) = 0
  - b_x(0, y) = -omega * rho * panel(y)
  - a_x(L, y) = kappa / impedance * b(L, y)
  - b_x(L, y) = -kappa / impedance * a(L, y)
  - a_y(x, 0) = 0
  - b_y(x, 0) = 0
  - a_y(x, W) = 0
  - b_y(x, W) = 0
