# Heat: a day in a brick wall with mineral wool on its outside, as the outdoor air changes.
domain: {x: [0, L], t: [0, 86400]}
constants: {L: 0.28, d: 0.2, k1: 0.8, k2: 0.04, C1: 1.5e6, C2: 8.4e4, h1: 8, h2: 25, room: 293}
inputs:
  air: {over: [t], sensors: 97, family: sine, modes: 4, amplitude: 6 / k, mean: 293}
outputs: [T, q]
equations:
  flux: q = -(k1 + (k2 - k1) * step(x - d)) * T_x
  balance: (C1 + (C2 - C1) * step(x - d)) * T_t = -q_x
  indoors: q(0, t) = h1 * (room - T(0, t))
  outdoors: q(L, t) = h2 * (T(L, t) - air(t))
  start: T(x, 0) = room
