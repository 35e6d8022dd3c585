# Ecology: mussels spread and multiply around the shore of a lake, in metres, years and animals a metre.
domain: {x: [0, L], t: [0, 6]}
constants: {L: 12000, D: 1.5e5, r: 0.9, K: 400}
inputs:
  survey: {over: [x], sensors: 96, family: fourier, modes: 3, amplitude: 0.6 / k, transform: 25 * exp(v)}
outputs: [n]
equations:
  growth: n_t = D * n_xx + r * n * (1 - n / K)
  around: n(0, t) = n(L, t)
  start: n(x, 0) = survey(x)
