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
  name: auto
  branch: linear
  branch_width: null
  branch_depth: null
  width: null
  depth: null
  scaled: null
data:
  train: grid.npz
  test: null
  inputs:
  - a
  outputs:
  - u
  coords:
  - x
  - t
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
p: null
w_phys: null
steps: null
seed: 0
device: cpu
dtype: auto
overrides:
- problem=dataset
- data.train=grid.npz
- data.inputs=[a]
- data.outputs=[u]
- data.coords=[x,t]
- model.branch=linear
- device=cpu
