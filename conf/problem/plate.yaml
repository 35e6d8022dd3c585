# The bending of a simply supported square plate, from its load.
name: plate
domain: {x: [0, 1], y: [0, 1]}
constants: {D: 0.01}
inputs:
  q: {over: [x, y], sensors: [32, 32], family: sine, modes: 10, amplitude: 1}
outputs: [w]
equations:
  plate: D * (w_xxxx + 2 * w_xxyy + w_yyyy) = q(x, y)
  left: w(0, y) = 0
  right: w(1, y) = 0
  bottom: w(x, 0) = 0
  top: w(x, 1) = 0
  left_moment: w_xx(0, y) = 0
  right_moment: w_xx(1, y) = 0
  bottom_moment: w_yy(x, 0) = 0
  top_moment: w_yy(x, 1) = 0
reference: opnet.solvers.references.modal.plate
loss: physics
