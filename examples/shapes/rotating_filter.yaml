# A porous drum spins in a porous tank and sucks the fluid in. The swirl gathers in a layer on the drum.
domain: {x: [-1, 1], y: [-1, 1]}
constants: {a: 0.4, suction: 0.1}
inputs:
  nu: {range: [0.008, 0.04], log: true}
  spin: {range: [0.5, 2]}
parts:
  drum: disk(0, 0, a)
shape: disk(0, 0, 1) - drum
outputs: [u, v, p]
equations:
  - u * u_x + v * u_y + p_x = nu * (u_xx + u_yy)
  - u * v_x + v * v_y + p_y = nu * (v_xx + v_yy)
  - u_x + v_y = 0
  - {eq: u = -suction * x / a**2 - spin * y, boundary: drum}
  - {eq: v = -suction * y / a**2 + spin * x, boundary: drum}
  - {eq: u = -suction * x, boundary: rest}
  - {eq: v = -suction * y, boundary: rest}
  - p(1, 0) = 0
