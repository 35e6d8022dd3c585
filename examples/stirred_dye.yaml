# Mixing, two coordinates in space: a small drop of dye goes once around a rotating tank as it spreads.
domain: {x: [-L, L], y: [-L, L], t: [0, 20]}
constants: {L: 0.5, spin: 2 * pi / 20, D: 2.5e-5, width: 0.035}
inputs:
  place: {range: [0.12, 0.2]}
outputs: [c]
equations:
  transport: c_t - spin * y * c_x + spin * x * c_y = D * (c_xx + c_yy)
  left: c(-L, y, t) = 0
  right: c(L, y, t) = 0
  front: c(x, -L, t) = 0
  back: c(x, L, t) = 0
  drop: c(x, y, 0) = 2 * exp(-((x - place)**2 + y**2) / (2 * width**2))
