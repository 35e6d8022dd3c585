# A rod cooling between cold ends, from its starting temperature.
name: heat
domain: {x: [0, L], t: [0, 0.5]}
constants: {L: 1, kappa: 1}
inputs:
  a: {over: [x], sensors: 128, family: sine, modes: 20, amplitude: k**-1.5}
outputs: [u]
equations:
  heat: u_t = kappa * u_xx
  left: u(0, t) = 0
  right: u(L, t) = 0
  start: u(x, 0) = a(x)
reference: opnet.solvers.references.modal.heat
record: {cases: 100, points: 128, times: {count: 32, formula: 0.5 * s**2}}
