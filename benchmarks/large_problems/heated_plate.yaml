# Three coordinates, and a source with many components.
domain: {x: [0, 1], y: [0, 2], t: [0, 0.5]}
inputs:
  f: {over: [x, y], sensors: 32, family: gaussian_process, length: 0.4}
outputs: [u]
equations:
  heat: u_t = 0.1 * (u_xx + u_yy) + f
  left: u(0, y, t) = 0
  right: u(1, y, t) = 0
  front: u_y(x, 0, t) = 0
  back: u_y(x, 2, t) = 0
  start: u(x, y, 0) = 0
