# Fluids, growth in space: rolls rise from a ripple of 1 nm/s in a heated ring of oil, by Swift and Hohenberg.
domain: {x: [0, L], t: [0, 600]}
constants: {L: 0.06, q: 2 * pi / 0.01, tau: 8, top: 1e-3, ripple: 1e-9}
inputs:
  excess: {range: [0.3, 0.5]}
outputs: [w]
equations:
  rolls: tau * w_t = (excess - 1) * w - 2 * w_xx / q**2 - w_xxxx / q**4 - w**3 / top**2
  ring: w(0, t) = w(L, t)
  start: w(x, 0) = ripple * exp(4 * (cos(2 * pi * x / L - 1) - 1)) * sin(10 * pi * x / L)
