# Acoustics: a loud 1 MHz wave steepens as it crosses a lossy liquid; s is the time since the wave's arrival.
domain: {x: [0, 0.2], s: [0, period]}
constants: {period: 1e-6, rho: 1000, c: 1500, beta: 3.5, delta: 2e-4}
inputs:
  source: {over: [s], sensors: 64, family: fourier, modes: 3, amplitude: 3e5 / k**2}
outputs: [p]
equations:
  travel: p_x = beta / (rho * c**3) * p * p_s + delta / (2 * c**3) * p_ss
  repeats: p(x, 0) = p(x, period)
  transducer: p(0, s) = source(s)
