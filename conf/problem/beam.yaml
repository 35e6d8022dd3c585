# The deflection of a cantilever, from its load.
name: beam
domain: {x: [0, L]}
constants: {E: 1, I: 1, L: 1}
inputs:
  q:
    over: [x]
    sensors: 20
    formula: >-
      a0
      + a1 * cos(pi * x / L) + a2 * cos(2 * pi * x / L) + a3 * cos(3 * pi * x / L)
      + b1 * sin(pi * x / L) + b2 * sin(2 * pi * x / L) + b3 * sin(3 * pi * x / L)
    draw: {a0: [-1, 1], a1: [-1, 1], a2: [-1, 1], a3: [-1, 1], b1: [-1, 1], b2: [-1, 1], b3: [-1, 1]}
outputs: [w]
equations:
  beam: E * I * w_xxxx = -q(x)
  held: w(0) = 0
  level: w_x(0) = 0
  no_moment: w_xx(L) = 0
  no_shear: w_xxx(L) = 0
reference: opnet.solvers.references.integrals.cantilever
record: {cases: 200, points: 25}
