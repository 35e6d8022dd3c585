# Chemistry: start-up of a tubular reactor with dispersion, a second-order reaction and an unsteady feed.
domain: {x: [0, L], t: [0, 400]}
constants: {L: 2, U: 0.01, D: 1e-3, rate: 1e-5, valve: 40}
inputs:
  feed: {over: [t], sensors: 81, family: gaussian_process, length: 80, std: 150, mean: 1000}
outputs: [c]
equations:
  balance: c_t + U * c_x = D * c_xx - rate * c**2
  inlet: U * c(0, t) - D * c_x(0, t) = U * feed(t) * (1 - exp(-(t / valve)**2))
  outlet: c_x(L, t) = 0
  flushed: c(x, 0) = 0
