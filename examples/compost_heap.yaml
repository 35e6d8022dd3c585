# Heat, two solutions: a self-heating layer has a cool stable state and a hot unstable one, which meet at 35.1 W/m3.
domain: {x: [-H, H]}
constants: {H: 0.5, k: 0.5, scale: 20}
inputs:
  heat: {range: [5, 34.8]}
  air: {range: [275, 300]}
outputs: [T]
equations:
  balance: k * T_xx + heat * exp((T - air) / scale) = 0
  bottom: T(-H) = air
  top: T(H) = air
