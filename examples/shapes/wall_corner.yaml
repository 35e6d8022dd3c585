# The corner of a brick wall, from a mesh file with named sides, between a room at 20 C and frost at -10 C.
shape: {file: wall_corner.msh}
constants: {k: 0.8}
inputs:
  draught: {range: [3, 10]}
  wind: {range: [8, 40]}
outputs: [T]
equations:
  conduction: T_xx + T_yy = 0
  room: {eq: -k * T_n = draught * (T - 20), boundary: indoors}
  weather: {eq: -k * T_n = wind * (T + 10), boundary: outdoors}
  cuts: {eq: T_n = 0, boundary: rest}
quantities:
  loss: {integral: draught * (20 - T), boundary: indoors}
  coldest: {min: T, boundary: indoors}
