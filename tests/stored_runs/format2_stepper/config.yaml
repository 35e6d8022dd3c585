problem:
  domain:
    t:
    - 0
    - 6
  inputs:
    f:
      over:
      - t
      sensors: 24
      family: sine
      modes: 3
  outputs:
  - u
  equations:
  - u_t = -u - 0.01 * u**2 + f
  - u(0) = 0
  name: forced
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
  name: stepper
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
  cases: 24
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
tolerance: 0.01
seed: 0
device: cpu
dtype: auto
overrides:
- problem=forced.yaml
- model=stepper
- tolerance=1e-2
- data.cases=24
- data.test_cases=2
- device=cpu
