problem:
  name: wave
  domain:
    x:
    - 0
    - L
    t:
    - 0
    - 0.5
  constants:
    L: 1
    c: 1
  inputs:
    a:
      over:
      - x
      sensors: 128
      family: sine
      modes: 10
      amplitude: k**-1.5
  outputs:
  - u
  equations:
    wave: u_tt = c**2 * u_xx
    left: u(0, t) = 0
    right: u(L, t) = 0
    shape: u(x, 0) = a(x)
    at_rest: u_t(x, 0) = 0
  reference: opnet.solvers.references.modal.string
  record:
    cases: 40
    points: 128
    times: 8
    end: 0.25
features:
  name: auto
  _target_: null
  modes: null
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
  cases: 12
  points: 16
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
- problem=wave
- loss=hybrid
- steps=20
- data.cases=12
- data.test_cases=2
- data.points=16
- device=cpu
