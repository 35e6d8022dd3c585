# A plucked string, recorded for only the first half of its time.
name: wave
domain: {x: [0, L], t: [0, 0.5]}
constants: {L: 1, c: 1}
inputs:
  a: {over: [x], sensors: 128, family: sine, modes: 10, amplitude: k**-1.5}
outputs: [u]
equations:
  wave: u_tt = c**2 * u_xx
  left: u(0, t) = 0
  right: u(L, t) = 0
  shape: u(x, 0) = a(x)
  at_rest: u_t(x, 0) = 0
reference: opnet.solvers.references.modal.string
record: {cases: 40, points: 128, times: 8, end: 0.25}
