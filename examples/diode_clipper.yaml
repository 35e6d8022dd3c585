# Circuits: a tone through the RC filter and the two opposed diodes of a distortion pedal.
domain: {t: [0, 2e-3]}
constants: {R: 2200, C: 4.7e-8, Is: 2.52e-9, Vt: 0.0453}
inputs:
  tone:
    over: [t]
    sensors: 101
    formula: level * sin(2 * pi * pitch * t)
    draw: {level: [0.5, 1.5], pitch: [700, 1100]}
outputs: [v]
equations:
  node: C * v_t = (tone(t) - v) / R - 2 * Is * sinh(v / Vt)
  start: v(0) = 0
