# A sphere of another conductivity in a uniform gradient. The faces have Maxwell's far field.
domain: {x: [-1, 1], y: [-1, 1], z: [-1, 1]}
constants: {a: 0.5}
inputs:
  contrast: {range: [0.1, 10], log: true}
parts:
  sphere: ball(0, 0, 0, a)
outputs: [T]
define:
  k: 1 + (contrast - 1) * inside(sphere)
equations:
  conduction: diff(k * T_x, x) + diff(k * T_y, y) + diff(k * T_z, z) = 0
  far:
    eq: T = x * (1 - (contrast - 1) / (contrast + 2) * a**3 / (x**2 + y**2 + z**2)**1.5)
    boundary: rest
quantities:
  gradient: {mean: T_x, region: sphere}
