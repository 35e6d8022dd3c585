problem:
  name: dataset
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
  branch: network
  branch_width: 4
  branch_depth: 2
  width: null
  depth: null
  modes: null
  grid: null
  scaled: null
solver:
  name: auto
  _target_: null
data:
  train: waves.npz
  test: null
  inputs: null
  outputs:
  - u
  coords:
  - t
  - x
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
steps: 20
tolerance: null
seed: 0
device: cpu
dtype: auto
overrides:
- problem=dataset
- data.train=waves.npz
- data.outputs=[u]
- data.coords=[t,x]
- model=stepper
- model.branch=network
- steps=20
- model.branch_width=4
- model.branch_depth=2
- data.test_cases=2
- device=cpu
