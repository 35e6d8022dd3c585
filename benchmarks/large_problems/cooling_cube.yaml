# Four coordinates.
domain: {x: [0, 1], y: [0, 1], z: [0, 1], t: [0, 1]}
constants: {D: 0.02}
inputs:
  a: {over: [x, y, z], sensors: 12, family: sine, modes: 2, amplitude: k**-2}
outputs: [u]
equations:
  heat: u_t = D * (u_xx + u_yy + u_zz)
  left: u(0, y, z, t) = 0
  right: u(1, y, z, t) = 0
  front: u(x, 0, z, t) = 0
  back: u(x, 1, z, t) = 0
  floor: u(x, y, 0, t) = 0
  top: u(x, y, 1, t) = 0
  start: u(x, y, z, 0) = a
reference: cube.py:solve
