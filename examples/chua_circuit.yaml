# Circuits, chaotic: Chua's oscillator with a cubic diode, where 10 mV at the start decide the scroll 3 ms later.
domain: {t: [0, 3e-3]}
constants: {R: 1600, C1: 1e-8, C2: 1e-7, L: 0.016, Ga: -7.14e-4, Gc: 3.9e-5}
inputs:
  charge: {range: [0.5, 0.51]}
outputs: [U, V, I]
equations:
  first: C1 * U_t = (V - U) / R - Ga * U - Gc * U**3
  second: C2 * V_t = (U - V) / R + I
  coil: L * I_t = -V
  charged: U(0) = charge
  empty: V(0) = 0
  still: I(0) = 0
