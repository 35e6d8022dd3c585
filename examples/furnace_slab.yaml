# Heat: half of a steel slab, whose properties change with temperature, in a furnace that is being fired up.
domain: {x: [0, L], t: [0, 3600]}
constants: {L: 0.08, rho: 7850, cp: 460, cp1: 0.28, k0: 53, k1: 0.033, h: 20, sigma: 5.67e-8, cold: 293}
inputs:
  furnace:
    over: [t]
    sensors: 73
    formula: cold + (peak - cold) * (1 - exp(-t / lag))
    draw: {peak: [1000, 1250], lag: [400, 900]}
  emissivity: {range: [0.6, 0.9]}
outputs: [T]
equations:
  balance: rho * (cp + cp1 * (T - cold)) * T_t = diff((k0 - k1 * (T - cold)) * T_x, x)
  middle: T_x(0, t) = 0
  face: >-
    (k0 - k1 * (T(L, t) - cold)) * T_x(L, t)
    = emissivity * sigma * (furnace(t)**4 - T(L, t)**4) + h * (furnace(t) - T(L, t))
  start: T(x, 0) = cold
