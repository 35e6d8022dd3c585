problem:
  domain:
    t:
    - 0
    - 2
  constants:
    rate:
      guess: 1
  inputs:
    start:
      range:
      - 1
      - 2
  outputs:
  - h
  equations:
    drain: h_t = -rate * h
    filled: h(0) = start
  name: tank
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
  branch_width: 6
  branch_depth: 1
  width: null
  depth: null
  scaled: null
data:
  train: levels.npz
  test: null
  inputs: null
  outputs: null
  coords: null
  axes: null
  cases: null
  points: null
  times: null
  noise: null
  test_cases: null
  train_at: null
  test_at: null
  record_end: null
  seed: 0
p: 3
w_phys: null
steps: 400
seed: 0
device: cpu
dtype: auto
overrides:
- problem=tank.yaml
- data.train=levels.npz
- p=3
- model.branch_width=6
- model.branch_depth=1
- steps=400
- device=cpu
