# An eighth of a thick steel sphere under pressure from within, in metres and MPa.
domain: {x: [0, 0.3], y: [0, 0.3], z: [0, 0.3]}
constants: {E: 2.1e5}
inputs:
  pressure: {range: [10, 60]}
  poisson: {range: [0.2, 0.35]}
parts:
  cavity: ball(0, 0, 0, 0.2)
  outside: ball(0, 0, 0, 0.3)
shape: (outside - cavity) & domain
outputs: [u, v, w]
define:
  G: E / (2 + 2 * poisson)
  swelling: 2 * G * poisson / (1 - 2 * poisson) * (u_x + v_y + w_z)
  sxx: swelling + 2 * G * u_x
  syy: swelling + 2 * G * v_y
  szz: swelling + 2 * G * w_z
  sxy: G * (u_y + v_x)
  sxz: G * (u_z + w_x)
  syz: G * (v_z + w_y)
equations:
  - sxx_x + sxy_y + sxz_z = 0
  - sxy_x + syy_y + syz_z = 0
  - sxz_x + syz_y + szz_z = 0
  - u(0, y, z) = 0
  - sxy(0, y, z) = 0
  - sxz(0, y, z) = 0
  - v(x, 0, z) = 0
  - sxy(x, 0, z) = 0
  - syz(x, 0, z) = 0
  - w(x, y, 0) = 0
  - sxz(x, y, 0) = 0
  - syz(x, y, 0) = 0
  - {eq: sxx * nx + sxy * ny + sxz * nz = -pressure * nx, boundary: cavity}
  - {eq: sxy * nx + syy * ny + syz * nz = -pressure * ny, boundary: cavity}
  - {eq: sxz * nx + syz * ny + szz * nz = -pressure * nz, boundary: cavity}
  - {eq: sxx * nx + sxy * ny + sxz * nz = 0, boundary: outside}
  - {eq: sxy * nx + syy * ny + syz * nz = 0, boundary: outside}
  - {eq: sxz * nx + syz * ny + szz * nz = 0, boundary: outside}
