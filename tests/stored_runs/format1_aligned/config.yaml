problem:
  name: burgers
  domain:
    x:
    - 0
    - 1
    t:
    - 0
    - 1
  constants:
    nu: 0.2
  inputs:
    a:
      over:
      - x
      sensors: 9
      family: fourier
      modes: 2
      amplitude: sqrt(2) * 625 * ((2*pi*k)**2 + 25)**-2
  outputs:
  - u
  equations:
    burgers: u_t + u * u_x = nu * u_xx
    periodic: u(0, t) = u(1, t)
    start: u(x, 0) = a(x)
  reference: opnet.solvers.references.transport.burgers
  loss: physics
features:
  name: auto
  _target_: null
  modes: 5
  options: {}
constraint:
  name: auto
loss:
  name: auto
  w_data: null
  w_residual: null
  w_ic: null
  w_bc: null
  weights: {}
  scaled: null
  cases: null
  points: null
  face_points: null
  draw: null
optimizer:
  name: auto
  _target_: null
  lr: null
  step_size: null
  gamma: null
  options: {}
model:
  name: auto
  branch: null
  branch_width: 6
  branch_depth: 1
  width: null
  depth: null
  scaled: null
data:
  train: null
  test: null
  inputs: null
  outputs: null
  coords: null
  axes: null
  cases: null
  points: null
  times: null
  noise: null
  test_cases: 1
  train_at: null
  test_at: null
  record_end: null
  seed: 0
p: 4
w_phys: null
steps: 20
seed: 0
device: cpu
dtype: auto
overrides:
- problem=burgers
- problem.constants.nu=0.2
- problem.inputs.a.modes=2
- problem.inputs.a.sensors=9
- features.modes=5
- p=4
- model.branch_width=6
- model.branch_depth=1
- data.test_cases=1
- steps=20
- device=cpu
