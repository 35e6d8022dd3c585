# Heat: one fin of a spacecraft's radiator, whose conductivity rises with temperature.
domain: {x: [0, L]}
constants: {L: 0.4, thickness: 1e-3, k0: 150, beta: 8e-4, emissivity: 0.85, sigma: 5.67e-8, sink: 200, base: 420}
outputs: [T]
equations:
  balance: thickness * diff(k0 * (1 + beta * (T - 293)) * T_x, x) = 2 * emissivity * sigma * (T**4 - sink**4)
  root: T(0) = base
  tip: T_x(L) = 0
