# Diffusion with a quadratic reaction, from its source.
name: diffusion_reaction
domain: {x: [0, 1], t: [0, 1]}
constants: {D: 0.01, rate: 0.01}
inputs:
  f: {over: [x], sensors: 100, family: gaussian_process, length: 0.2, std: 1}
outputs: [u]
equations:
  balance: u_t = D * u_xx + rate * u**2 + f(x)
  left: u(0, t) = 0
  right: u(1, t) = 0
  start: u(x, 0) = 0
reference: opnet.solvers.references.reaction.diffusion_reaction
