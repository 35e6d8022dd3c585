# Flow in time: vortices are shed from a cylinder in a channel at a Reynolds number of 100. This is benchmark
# 2D-2 of Schäfer and Turek (1996), started from rest. It has no inputs, so the run holds one solution.
domain: {x: [0, 2.2], y: [0, 0.41], t: [0, 5]}
constants: {U: 1.5, nu: 1e-3, height: 0.41, diameter: 0.1, force: (2 * U / 3)**2 * diameter / 2}
parts:
  body: disk(0.2, 0.2, diameter / 2)
shape: domain - body
outputs: [u, v, p]
define:
  vorticity: v_x - u_y
equations:
  momentum_x: u_t + u * u_x + v * u_y + p_x = nu * (u_xx + u_yy)
  momentum_y: v_t + u * v_x + v * v_y + p_y = nu * (v_xx + v_yy)
  continuity: u_x + v_y = 0
  inflow_u: u(0, y, t) = 4 * U * y / height * (1 - y / height)
  inflow_v: v(0, y, t) = 0
  outflow_u: nu * u_x(2.2, y, t) = p(2.2, y, t)
  outflow_v: v_x(2.2, y, t) = 0
  wall_u: {eq: u = 0, boundary: rest}
  wall_v: {eq: v = 0, boundary: rest}
  rest_u: u(x, y, 0) = 0
  rest_v: v(x, y, 0) = 0
# The normal points out of the fluid, and so into the body.
quantities:
  drag: {integral: (p * nx - nu * u_n) / force, boundary: body}
  lift: {integral: (p * ny - nu * v_n) / force, boundary: body}
