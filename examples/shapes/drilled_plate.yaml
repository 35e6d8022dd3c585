# A quarter of a wide plate in tension, with a hole of any size. Its far sides bear Kirsch's (1898) stresses.
domain: {x: [0, 1], y: [0, 1]}
constants: {E: 200, load: 1}
inputs:
  a: {range: [0.1, 0.3]}
  poisson: {range: [0.2, 0.4]}
parts:
  hole: disk(0, 0, a)
shape: domain - hole
outputs: [u, v, sxx, syy, sxy]
define:
  near: a**2 / (x**2 + y**2)
  angle: atan2(y, x)
  far_xx: load * (1 - near * (1.5 * cos(2 * angle) + cos(4 * angle)) + 1.5 * near**2 * cos(4 * angle))
  far_yy: load * (-near * (0.5 * cos(2 * angle) - cos(4 * angle)) - 1.5 * near**2 * cos(4 * angle))
  far_xy: load * (-near * (0.5 * sin(2 * angle) + sin(4 * angle)) + 1.5 * near**2 * sin(4 * angle))
equations:
  - sxx = E / (1 - poisson**2) * (u_x + poisson * v_y)
  - syy = E / (1 - poisson**2) * (v_y + poisson * u_x)
  - sxy = E / (2 + 2 * poisson) * (u_y + v_x)
  - sxx_x + sxy_y = 0
  - sxy_x + syy_y = 0
  - u(0, y) = 0
  - sxy(0, y) = 0
  - v(x, 0) = 0
  - sxy(x, 0) = 0
  - {eq: sxx * nx + sxy * ny = 0, boundary: hole}
  - {eq: sxy * nx + syy * ny = 0, boundary: hole}
  - {eq: sxx * nx + sxy * ny = far_xx * nx + far_xy * ny, boundary: rest}
  - {eq: sxy * nx + syy * ny = far_xy * nx + far_yy * ny, boundary: rest}
quantities:
  peak: {max: sxx}
