problem:
  name: heat
  domain:
    x:
    - 0
    - L
    t:
    - 0
    - 0.5
  constants:
    L: 1
    kappa: 1
  inputs:
    a:
      over:
      - x
      sensors: 9
      family: sine
      modes: 2
      amplitude: k**-1.5
  outputs:
  - u
  equations:
    heat: u_t = kappa * u_xx
    left: u(0, t) = 0
    right: u(L, t) = 0
    start: u(x, 0) = a(x)
  reference: opnet.solvers.references.modal.heat
  record:
    cases: 100
    points: 128
    times:
      count: 32
      formula: 0.5 * s**2
features:
  name: fourier
  _target_: opnet.model.features.fourier
  modes: 2
  options: {}
constraint:
  name: auto
loss:
  name: hybrid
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
  name: separable
  branch: null
  branch_width: null
  branch_depth: null
  width: 6
  depth: 1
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
  times: 4
  noise: null
  test_cases: 1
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
- problem=heat
- problem.inputs.a.sensors=9
- problem.inputs.a.modes=2
- data.times=4
- data.cases=8
- data.test_cases=1
- data.points=8
- model=separable
- features=fourier
- features.modes=2
- model.width=6
- model.depth=1
- p=4
- loss=hybrid
- steps=20
- device=cpu
