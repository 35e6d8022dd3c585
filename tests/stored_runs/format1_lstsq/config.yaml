problem:
  name: beam
  domain:
    x:
    - 0
    - L
  constants:
    E: 1
    I: 1
    L: 1
  inputs:
    q:
      over:
      - x
      sensors: 20
      formula: a0 + a1 * cos(pi * x / L) + a2 * cos(2 * pi * x / L) + a3 * cos(3 *
        pi * x / L) + b1 * sin(pi * x / L) + b2 * sin(2 * pi * x / L) + b3 * sin(3
        * pi * x / L)
      draw:
        a0:
        - -1
        - 1
        a1:
        - -1
        - 1
        a2:
        - -1
        - 1
        a3:
        - -1
        - 1
        b1:
        - -1
        - 1
        b2:
        - -1
        - 1
        b3:
        - -1
        - 1
  outputs:
  - w
  equations:
    beam: E * I * w_xxxx = -q(x)
    held: w(0) = 0
    level: w_x(0) = 0
    no_moment: w_xx(L) = 0
    no_shear: w_xxx(L) = 0
  reference: opnet.solvers.references.integrals.cantilever
  record:
    cases: 200
    points: 25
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
  name: lstsq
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
  points: 12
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
seed: 0
device: cpu
dtype: auto
overrides:
- problem=beam
- optimizer=lstsq
- data.cases=12
- data.test_cases=2
- data.points=12
- device=cpu
