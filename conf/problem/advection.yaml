# A profile carried along at a varying speed, from that speed.
name: advection
domain: {x: [0, 1], t: [0, 1]}
inputs:
  c:
    over: [x]
    sensors: 100
    family: gaussian_process
    length: 0.2
    std: 1
    transform: v - min(v) + 1
outputs: [u]
equations:
  advection: u_t + c(x) * u_x = 0
  start: u(x, 0) = sin(pi * x)
  inflow: u(0, t) = sin(pi * t / 2)
reference: opnet.solvers.references.transport.advection
loss: physics
