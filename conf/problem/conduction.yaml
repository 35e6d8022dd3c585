# Steady conduction along a rod, from the temperature of its hot end.
name: conduction
domain: {x: [0, L]}
constants: {L: 1}
inputs:
  T_bc: {range: [10, 110]}
outputs: [T]
equations:
  conduction: T_xx = 0
  cold: T(0) = 0
  hot: T(L) = T_bc
reference: opnet.solvers.references.integrals.conduction
record: {cases: 10, points: 25}
