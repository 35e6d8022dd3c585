problem:
  domain:
    t:
    - 0
    - 2
  inputs:
    r:
      range:
      - 1
      - 2
    start:
      range:
      - 0.2
      - 0.4
  outputs:
  - n
  equations:
    logistic: n_t = r * n * (1 - n)
    seeded: n(0) = start
  name: growth
features:
  name: auto
  _target_: null
  modes: 6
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
  cases: 12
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
steps: 20
seed: 0
device: cpu
dtype: auto
overrides:
- problem=growth.yaml
- model.branch_width=6
- model.branch_depth=1
- p=4
- features.modes=6
- data.cases=12
- data.test_cases=2
- steps=20
- device=cpu
