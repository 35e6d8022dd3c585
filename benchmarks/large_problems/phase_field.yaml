# Three coordinates, and nonlinear: the Allen-Cahn equation.
domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
inputs:
  a: {over: [x, y], sensors: 16, family: sine, modes: 3, amplitude: 0.5 * k**-2}
outputs: [u]
equations:
  phase: u_t = 0.02 * (u_xx + u_yy) + u - u**3
  left: u(0, y, t) = 0
  right: u(1, y, t) = 0
  front: u(x, 0, t) = 0
  back: u(x, 1, t) = 0
  start: u(x, y, 0) = a
