# Chemistry: A turns to B, giving off heat, and B decays, in a jacketed batch reactor.
domain: {t: [0, 3600]}
constants: {k1: 3e6, E1: 6e4, k2: 2e8, E2: 7.5e4, R: 8.314, heat: 8e4, rho: 1000, cp: 4000, cooling: 8000}
inputs:
  jacket: {over: [t], sensors: 61, family: gaussian_process, length: 900, std: 4, mean: 330}
  charge: {range: [800, 1200]}
outputs: [A, B, T]
equations:
  reactant: A_t = -k1 * exp(-E1 / (R * T)) * A
  product: B_t = k1 * exp(-E1 / (R * T)) * A - k2 * exp(-E2 / (R * T)) * B
  energy: rho * cp * T_t = heat * k1 * exp(-E1 / (R * T)) * A + cooling * (jacket(t) - T)
  charged: A(0) = charge
  clean: B(0) = 0
  warm: T(0) = 320
