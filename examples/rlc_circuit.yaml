# Circuits: a series RLC circuit with a charged capacitor, switched onto a noisy source.
domain: {t: [0, 2e-3]}
constants: {R: 47, L: 1e-2, C: 1e-6}
inputs:
  source: {over: [t], sensors: 101, family: gaussian_process, length: 2e-4, std: 2, mean: 5}
  charged: {range: [0, 3]}
outputs: [v, i]
equations:
  loop: L * i_t + R * i + v = source(t)
  capacitor: C * v_t = i
  voltage: v(0) = charged
  current: i(0) = 0
