# A round shaft that is heated more on one side from t = 0, and is cooled at its surface.
domain: {x: [-1, 1], y: [-1, 1], t: [0, 1]}
inputs:
  biot: {range: [0.5, 5]}
  tilt: {range: [0, 1]}
shape: disk(0, 0, 1)
outputs: [T]
equations:
  heat: T_t = T_xx + T_yy + 1 + tilt * x
  start: T(x, y, 0) = 0
  air: {eq: -T_n = biot * T, boundary: rest}
