# A plucked square drum, recorded for only the first half of its time.
name: membrane
domain: {x: [0, 1], y: [0, 1], t: [0, 0.5]}
constants: {c: 1}
inputs:
  a: {over: [x, y], sensors: [24, 24], family: sine, modes: 4, amplitude: k**-1.5}
outputs: [u]
equations:
  wave: u_tt = c**2 * (u_xx + u_yy)
  left: u(0, y, t) = 0
  right: u(1, y, t) = 0
  bottom: u(x, 0, t) = 0
  top: u(x, 1, t) = 0
  shape: u(x, y, 0) = a(x, y)
  at_rest: u_t(x, y, 0) = 0
reference: opnet.solvers.references.modal.membrane
record: {cases: 40, points: 24, times: 8, end: 0.25}
