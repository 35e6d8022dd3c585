# Superconductors, fronts: two flux quanta of opposite sign pass through each other in a long Josephson junction.
domain: {x: [-L, L], t: [0, 2 * meet]}
constants: {L: 3e-4, depth: 1e-5, c: 1e7, meet: 1.2e-11}
inputs:
  beta: {range: [0.5, 0.8]}
outputs: [phase]
equations:
  sine_gordon: phase_tt = c**2 * (phase_xx - sin(phase) / depth**2)
  left: phase_x(-L, t) = 0
  right: phase_x(L, t) = 0
  start: >-
    phase(x, 0) = -4 * atan(sinh(beta * c * meet / (depth * sqrt(1 - beta**2)))
    / (beta * cosh(x / (depth * sqrt(1 - beta**2)))))
  moving: >-
    phase_t(x, 0) = 4 * beta**2 * c / (depth * sqrt(1 - beta**2))
    * cosh(beta * c * meet / (depth * sqrt(1 - beta**2))) * cosh(x / (depth * sqrt(1 - beta**2)))
    / ((beta * cosh(x / (depth * sqrt(1 - beta**2))))**2 + sinh(beta * c * meet / (depth * sqrt(1 - beta**2)))**2)
