# Atomic physics, 300 periods: a calcium ion shakes and swings in the radio-frequency field of a Paul trap.
domain: {t: [0, 3e-4]}
constants: {charge: 1.602e-19, mass: 6.64e-26, radius: 3e-3, drive: 2 * pi * 1e6, drag: 4e3}
inputs:
  voltage: {range: [21.5, 22.5]}
  offset: {range: [5e-5, 2e-4]}
outputs: [y]
equations:
  motion: y_tt + drag * y_t = -2 * charge * voltage / (mass * radius**2) * cos(drive * t) * y
  loaded: y(0) = offset
  at_rest: y_t(0) = 0
