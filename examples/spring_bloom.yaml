# Ecology: nutrient, algae and grazers in a lake as the light returns, in days and mmol of nitrogen a m3.
domain: {t: [0, 90]}
constants: {uptake: 0.6, half: 1, grazing: 0.35, sated: 3, kept: 0.4, loss: 0.05, death: 0.06}
outputs: [N, P, Z]
equations:
  nutrient: >-
    N_t = -uptake * (0.6 - 0.4 * cos(2 * pi * (t + 50) / 365)) * N / (half + N) * P
    + (1 - kept) * grazing * P / (sated + P) * Z + loss * P + death * Z
  algae: >-
    P_t = uptake * (0.6 - 0.4 * cos(2 * pi * (t + 50) / 365)) * N / (half + N) * P
    - grazing * P / (sated + P) * Z - loss * P
  grazers: Z_t = kept * grazing * P / (sated + P) * Z - death * Z
  winter_nutrient: N(0) = 8
  winter_algae: P(0) = 0.3
  winter_grazers: Z(0) = 0.5
