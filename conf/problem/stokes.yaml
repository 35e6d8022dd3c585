# Creeping flow in a square cavity, from the speed of its lid.
name: stokes
domain: {x: [0, 1], y: [0, 1]}
constants: {mu: 0.01}
inputs:
  g: {over: [x], sensors: 101, family: gaussian_process, length: 0.2, std: 1}
outputs: [u, v, p]
equations:
  momentum_x: mu * (u_xx + u_yy) = p_x
  momentum_y: mu * (v_xx + v_yy) = p_y
  continuity: u_x + v_y = 0
  lid: u(x, 1) = (1 + g(x) / 10) * x * (1 - x)
  bottom_u: u(x, 0) = 0
  left_u: u(0, y) = 0
  right_u: u(1, y) = 0
  top_v: v(x, 1) = 0
  bottom_v: v(x, 0) = 0
  left_v: v(0, y) = 0
  right_v: v(1, y) = 0
  # Far from the lid's corners, where the pressure is least smooth.
  pressure_level: p(0.5, 0) = 0
reference: opnet.solvers.references.cavity.stokes
loss: physics
