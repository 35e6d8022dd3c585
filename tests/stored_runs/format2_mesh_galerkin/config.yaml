problem:
  domain:
    x:
    - 0
    - 1
    y:
    - 0
    - 1
  inputs:
    a:
      range:
      - 1
      - 2
    b:
      range:
      - 1
      - 2
    c:
      range:
      - 1
      - 2
    d:
      range:
      - 1
      - 2
    e:
      range:
      - 1
      - 2
  shape: polygon(0, 0, 1, 0, 0, 1)
  outputs:
  - u
  equations:
  - (a + b) * u_xx + (c + d) * u_yy = e * u - 1
  - eq: u = 0
    boundary: rest
  name: many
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
p: 4
w_phys: null
steps: null
tolerance: null
seed: 0
device: cpu
dtype: auto
overrides:
- problem=many.yaml
- p=4
- data.test_cases=2
- device=cpu
