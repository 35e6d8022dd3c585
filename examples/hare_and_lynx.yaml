# Ecology: twenty years of hares and lynx by the Lotka-Volterra equations, in animals and years.
domain: {t: [0, 20]}
constants: {birth: 0.55, hunting: 2.8e-5, death: 0.8, feeding: 2.4e-5}
inputs:
  hares: {range: [25000, 40000]}
  lynx: {range: [6000, 12000]}
outputs: [H, P]
equations:
  - H_t = birth * H - hunting * H * P
  - P_t = feeding * H * P - death * P
  - H(0) = hares
  - P(0) = lynx
