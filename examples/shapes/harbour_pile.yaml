# A plane wave exp(i k x) meets a hard pile. `re` and `im` are the scattered wave, which leaves at r = 2.
domain: {x: [-2, 2], y: [-2, 2]}
inputs:
  k: {range: [2, 7]}
parts:
  pile: disk(0, 0, 0.5)
shape: disk(0, 0, 2) - pile
outputs: [re, im]
equations:
  - re_xx + re_yy + k**2 * re = 0
  - im_xx + im_yy + k**2 * im = 0
  - {eq: re_n = k * nx * sin(k * x), boundary: pile}
  - {eq: im_n = -k * nx * cos(k * x), boundary: pile}
  - {eq: re_n = -k * im - re / 4, boundary: rest}
  - {eq: im_n = k * re - im / 4, boundary: rest}
