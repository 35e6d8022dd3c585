# Structures: a simply supported steel footbridge sways as a gust builds up along it.
domain: {x: [0, L], t: [0, 1]}
constants: {L: 30, E: 2.1e11, I: 0.02, mass: 1500, damping: 1100, rise: 0.15}
inputs:
  gust: {over: [x], sensors: 61, family: sine, modes: 3, amplitude: 2000 / k}
outputs: [w]
equations:
  motion: mass * w_tt + damping * w_t + E * I * w_xxxx = gust(x) * (1 - exp(-(t / rise)**2))
  left: w(0, t) = 0
  right: w(L, t) = 0
  left_pin: w_xx(0, t) = 0
  right_pin: w_xx(L, t) = 0
  straight: w(x, 0) = 0
  at_rest: w_t(x, 0) = 0
