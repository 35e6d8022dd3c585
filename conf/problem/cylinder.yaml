# Steady flow past a cylinder in a channel, from the viscosity.
# At nu = 1e-3 the Reynolds number is 20, and this is benchmark 2D-1 of Schäfer and Turek (1996).
name: cylinder
domain: {x: [0, 2.2], y: [0, 0.41]}
constants: {U: 0.3, height: 0.41, diameter: 0.1, force: (2 * U / 3)**2 * diameter / 2}
inputs:
  nu: {range: [7e-4, 1e-2], log: true}
parts:
  body: disk(0.2, 0.2, diameter / 2)
shape: domain - body
outputs: [u, v, p]
define:
  speed: sqrt(u**2 + v**2)
  vorticity: v_x - u_y
equations:
  momentum_x: u * u_x + v * u_y + p_x = nu * (u_xx + u_yy)
  momentum_y: u * v_x + v * v_y + p_y = nu * (v_xx + v_yy)
  continuity: u_x + v_y = 0
  inflow_u: u(0, y) = 4 * U * y / height * (1 - y / height)
  inflow_v: v(0, y) = 0
  outflow_u: nu * u_x(2.2, y) = p(2.2, y)
  outflow_v: v_x(2.2, y) = 0
  wall_u: {eq: u = 0, boundary: rest}
  wall_v: {eq: v = 0, boundary: rest}
loss: hybrid
# The normal points out of the fluid, and so into the body.
quantities:
  drag: {integral: (p * nx - nu * u_n) / force, boundary: body}
  lift: {integral: (p * ny - nu * v_n) / force, boundary: body}
  drop: p(0.15, 0.2) - p(0.25, 0.2)
