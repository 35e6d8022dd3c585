# Hydrology, a long forcing: two years of floods pass through a lake with sloping banks and over its weir.
domain: {t: [0, 730 * day]}
constants: {day: 86400, area: 8e6, banks: 0.4, weir: 25}
inputs:
  inflow: {over: [t], sensors: 731, family: gaussian_process, length: 6 * day, std: 0.6, transform: 20 * exp(v)}
outputs: [h]
equations:
  balance: area * (1 + banks * h) * h_t = inflow(t) - weir * h**1.5
  start: h(0) = 0.8
