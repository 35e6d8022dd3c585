# Circuits: a logic edge runs along two metres of lossy 50-ohm cable into a load that does not match it.
domain: {x: [0, length], t: [0, 4e-8]}
constants: {length: 2, L: 2.5e-7, C: 1e-10, R: 1.5, driver: 33, load: 100}
inputs:
  edge:
    over: [t]
    sensors: 161
    formula: level * (1 + tanh((t - delay) / 1.5e-9)) / 2
    draw: {level: [1.8, 3.3], delay: [1e-8, 1.4e-8]}
outputs: [V, I]
equations:
  series: V_x = -L * I_t - R * I
  shunt: I_x = -C * V_t
  near: V(0, t) = edge(t) - driver * I(0, t)
  far: V(length, t) = load * I(length, t)
  no_voltage: V(x, 0) = 0
  no_current: I(x, 0) = 0
