# Finance: the Black-Scholes price in dollars of a European call on a share at s, with t years left.
domain: {s: [0, top], t: [0, 1]}
constants: {strike: 100, top: 400, r: 0.04}
inputs:
  sigma: {range: [0.15, 0.3]}
outputs: [V]
equations:
  pricing: V_t = 0.5 * sigma**2 * s**2 * V_ss + r * s * V_s - r * V
  payoff: V(s, 0) = max(s - strike, 0)
  worthless: V(0, t) = 0
  certain: V(top, t) = top - strike * exp(-r * t)
