# Heat: a fan-cooled aluminium plate warms up under the power map of a circuit board.
domain: {x: [0, L], y: [0, W], t: [0, 30]}
constants: {L: 0.12, W: 0.08, thickness: 2e-3, kappa: 167, rho: 2700, cp: 896, h: 120, air: 298}
inputs:
  power: {over: [x, y], sensors: 25, family: cosine, modes: 3, amplitude: 2500 / k, mean: 8000}
outputs: [T]
equations:
  balance: rho * cp * T_t = kappa * (T_xx + T_yy) + (power(x, y) - h * (T - air)) / thickness
  left: T_x(0, y, t) = 0
  right: T_x(L, y, t) = 0
  front: T_y(x, 0, t) = 0
  back: T_y(x, W, t) = 0
  start: T(x, y, 0) = air
