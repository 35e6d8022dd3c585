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
  branch: polynomial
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
  train: driven.npz
  test: null
  inputs:
  - f
  outputs:
  - y
  coords:
  - t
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
- problem=dataset
- data.train=driven.npz
- data.inputs=[f]
- data.outputs=[y]
- data.coords=[t]
- model=stepper
- model.branch=polynomial
- data.test_cases=2
- device=cpu
