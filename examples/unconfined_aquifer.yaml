# Hydrology: the water table between a river and a hillside, with rain above and seepage along half the hill.
domain: {x: [0, L], y: [0, W]}
constants: {L: 1000, W: 600, K: 1e-4}
inputs:
  rain: {over: [x, y], sensors: 21, family: gaussian_process, length: 350, std: 0.4, transform: 8e-9 * exp(v)}
  river: {range: [8, 12]}
  seepage: {range: [0, 2e-5]}
outputs: [h]
equations:
  flow: diff(K * h * h_x, x) + diff(K * h * h_y, y) + rain(x, y) = 0
  bank: h(0, y) = river
  gravel:
    eq: K * h(L, y) * h_x(L, y) = seepage * cos(pi * y / W)**2
    where: {y: [0, W / 2]}
  rock:
    eq: h_x(L, y) = 0
    where: {y: [W / 2, W]}
  south: h_y(x, 0) = 0
  north: h_y(x, W) = 0
