# The integral of a random function.
name: antiderivative
domain: {x: [0, 1]}
inputs:
  f: {over: [x], sensors: 100, family: gaussian_process, length: 0.2, std: 1}
outputs: [u]
equations:
  slope: u_x = f(x)
  start: u(0) = 0
reference: opnet.solvers.references.integrals.antiderivative
loss: physics
