problem:
  name: antiderivative
  domain:
    x:
    - 0
    - 1
  inputs:
    f:
      over:
      - x
      sensors: 9
      family: gaussian_process
      length: 0.6
      std: 1
  outputs:
  - u
  equations:
    slope: u_x = f(x)
    start: u(0) = 0
  reference: opnet.solvers.references.integrals.antiderivative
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
  name: modulated
  branch: null
  branch_width: 6
  branch_depth: 1
  width: 6
  depth: 2
  scaled: null
data:
  train: null
  test: null
  inputs: null
  outputs: null
  coords: null
  axes: null
  cases: 8
  points: 8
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
seed: 0
device: cpu
dtype: auto
overrides:
- problem=antiderivative
- problem.inputs.f.sensors=9
- problem.inputs.f.length=0.6
- data.cases=8
- data.test_cases=2
- data.points=8
- model=modulated
- model.width=6
- model.depth=2
- model.branch_width=6
- model.branch_depth=1
- features.modes=5
- steps=20
- device=cpu
