# Viscous Burgers flow on a ring, from its starting velocity: a front that moves with the input.
name: burgers
domain: {x: [0, 1], t: [0, 1]}
constants: {nu: 0.01}
inputs:
  a:
    over: [x]
    sensors: 101
    family: fourier
    modes: 32
    amplitude: sqrt(2) * 625 * ((2*pi*k)**2 + 25)**-2
outputs: [u]
equations:
  burgers: u_t + u * u_x = nu * u_xx
  periodic: u(0, t) = u(1, t)
  start: u(x, 0) = a(x)
reference: opnet.solvers.references.transport.burgers
loss: physics
