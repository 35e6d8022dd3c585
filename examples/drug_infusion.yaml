# Pharmacology: a drug in blood and tissue, in kg/m3, during an hour's infusion and for five hours after.
domain: {t: [0, 21600]}
constants: {V1: 0.015, V2: 0.03, exchange: 4e-6, stop: 3600}
inputs:
  rate: {range: [1e-7, 3e-7]}
  clearance: {range: [1e-6, 3e-6]}
outputs: [blood, tissue]
equations:
  during:
    eq: V1 * blood_t = rate - clearance * blood - exchange * (blood - tissue)
    where: {t: [0, stop]}
  after:
    eq: V1 * blood_t = -clearance * blood - exchange * (blood - tissue)
    where: {t: [stop, 21600]}
  uptake: V2 * tissue_t = exchange * (blood - tissue)
  clean_blood: blood(0) = 0
  clean_tissue: tissue(0) = 0
