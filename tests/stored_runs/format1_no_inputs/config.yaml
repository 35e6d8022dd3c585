problem:
  domain:
    x:
    - 0
    - 1
  outputs:
  - T
  - q
  equations:
    flux: q = -(1 + step(x - 0.5)) * T_x
    balance: q_x = -T
    base: T(0) = 1
    tip: q(1) = 0
  name: fin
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
  branch: null
  branch_width: null
  branch_depth: null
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
p: null
w_phys: null
steps: 20
seed: 0
device: cpu
dtype: auto
overrides:
- problem=fin.yaml
- data.test_cases=1
- steps=20
- device=cpu
