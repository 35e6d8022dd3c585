problem:
  domain:
    x:
    - -1
    - 1
    y:
    - -1
    - 1
  inputs:
    k:
      range:
      - 1
      - 2
    h:
      range:
      - 1
      - 2
  shape: disk(0, 0, 1)
  outputs:
  - u
  equations:
  - -k * (u_xx + u_yy) = 1
  - eq: -k * u_n = h * u
    boundary: rest
  quantities:
    average:
      mean: u
  name: disc
features:
  name: auto
  _target_: null
  modes: null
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
  _target_: null
  branch: null
  branch_width: null
  branch_depth: null
  width: null
  depth: null
  modes: null
  grid: null
  scaled: null
solver:
  name: auto
  _target_: null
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
  test_cases: 2
  train_at: null
  test_at: null
  record_end: null
  seed: 0
p: null
w_phys: null
steps: null
tolerance: null
seed: 0
device: cpu
dtype: auto
overrides:
- problem=disc.yaml
- data.test_cases=2
- device=cpu
