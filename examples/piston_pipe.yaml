# Acoustics: a piston sends a pulse down a pipe of air, and the open end sends it back.
domain: {x: [0, L], t: [0, 8e-3]}
constants: {L: 0.85, c: 343, rho: 1.204}
inputs:
  speed:
    over: [t]
    sensors: 161
    formula: peak * exp(-((t - 2.8e-3) / width)**2)
    draw: {peak: [0.01, 0.05], width: [5e-4, 7e-4]}
outputs: [p]
equations:
  wave: p_tt = c**2 * p_xx
  piston: p_x(0, t) = -rho * speed_t(t)
  open: p(L, t) = 0
  silent: p(x, 0) = 0
  still: p_t(x, 0) = 0
