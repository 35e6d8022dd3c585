# Oceans, nonlinear in two coordinates: eddies strain each other for two weeks; the stream function has no rate.
domain: {x: [0, L], y: [0, L], t: [0, 1.2e6]}
constants: {L: 4e5, k: 2 * pi / L, radius: 8e4, viscosity: 200}
inputs:
  swirl: {range: [3e-6, 5e-6]}
outputs: [q, psi]
equations:
  vorticity: q_t + psi_x * q_y - psi_y * q_x = viscosity * (q_xx + q_yy)
  inversion: psi_xx + psi_yy - psi / radius**2 = q
  q_east: q(0, y, t) = q(L, y, t)
  q_north: q(x, 0, t) = q(x, L, t)
  psi_east: psi(0, y, t) = psi(L, y, t)
  psi_north: psi(x, 0, t) = psi(x, L, t)
  start: q(x, y, 0) = swirl * (sin(k * x) * sin(k * y) + 0.6 * cos(2 * k * x + k * y) + 0.5 * cos(k * y + 1))
