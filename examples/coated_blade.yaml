# Heat: the wall of a turbine blade, nickel alloy under a ceramic coat, between hot gas and cooling air.
domain: {x: [0, L], y: [0, H]}
constants: {L: 0.02, H: 3.5e-3, d: 3e-3, k1: 22, k2: 1.2, h1: 1500, h2: 3000}
inputs:
  gas: {over: [x], sensors: 65, family: cosine, modes: 5, amplitude: 80 / k, mean: 1600}
  coolant: {range: [700, 850]}
outputs: [T, q]
equations:
  flux: q = -(k1 + (k2 - k1) * step(y - d)) * T_y
  balance: q_y = (k1 + (k2 - k1) * step(y - d)) * T_xx
  cooled: q(x, 0) = h1 * (coolant - T(x, 0))
  heated: q(x, H) = h2 * (T(x, H) - gas(x))
  left: T_x(0, y) = 0
  right: T_x(L, y) = 0
