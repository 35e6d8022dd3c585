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
      sensors: 9
      family: sine
      modes: 2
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
  name: fourier_time
  _target_: opnet.model.features.fourier_time
  modes: 2
  options: {}
constraint:
  name: envelope
loss:
  name: data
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
  name: adam
  _target_: torch.optim.Adam
  lr: null
  step_size: null
  gamma: null
  options:
    fused: true
model:
  name: deeponet
  branch: plain
  branch_width: 6
  branch_depth: 1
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
- problem=wave
- problem.inputs.a.sensors=9
- problem.inputs.a.modes=2
- data.times=4
- data.cases=8
- data.test_cases=1
- data.points=8
- model=deeponet
- constraint=envelope
- features=fourier_time
- features.modes=2
- model.branch=plain
- optimizer=adam
- model.width=6
- model.depth=1
- p=4
- model.branch_width=6
- model.branch_depth=1
- loss=data
- steps=20
- device=cpu
