# Physiology, relaxation: a Morris-Lecar cell fires a train of spikes whose timing moves with the current, in mV and ms.
domain: {t: [0, 500]}
constants: {C: 5, gCa: 4, gK: 8, gL: 2, ECa: 120, EK: -84, EL: -60, opening: 0.04}
inputs:
  current: {range: [50, 54]}
outputs: [V, n]
equations:
  membrane: C * V_t = current - gL * (V - EL) - gCa * (1 + tanh((V + 1.2) / 18)) / 2 * (V - ECa) - gK * n * (V - EK)
  gate: n_t = opening * cosh((V - 12) / 34.8) * ((1 + tanh((V - 12) / 17.4)) / 2 - n)
  resting: V(0) = -60
  closed: n(0) = 0
