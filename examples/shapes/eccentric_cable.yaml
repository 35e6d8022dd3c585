# A cable whose core is off centre. The core's radius and its offset vary.
domain: {x: [-1, 1], y: [-1, 1]}
inputs:
  radius: {range: [0.15, 0.3]}
  offset: {range: [0.05, 0.5]}
parts:
  core: disk(offset, 0, radius)
shape: disk(0, 0, 1) - core
outputs: [V]
equations:
  insulation: V_xx + V_yy = 0
  live: {eq: V = 1, boundary: core}
  sheath: {eq: V = 0, boundary: rest}
quantities:
  capacitance: {integral: V_n, boundary: core}
