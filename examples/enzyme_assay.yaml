# Biochemistry, stiff: an enzyme binds in a millisecond and works for a minute, on doses over two decades, in mol/L.
domain: {t: [0, 60]}
constants: {binding: 1e7, release: 400, turnover: 100, enzyme: 1e-7}
inputs:
  dose: {range: [1e-6, 3e-4], log: true}
outputs: [S, C, P]
equations:
  substrate: S_t = release * C - binding * (enzyme - C) * S
  complex: C_t = binding * (enzyme - C) * S - (release + turnover) * C
  product: P_t = turnover * C
  dosed: S(0) = dose
  unbound: C(0) = 0
  none_made: P(0) = 0
