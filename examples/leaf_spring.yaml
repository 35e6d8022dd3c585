# Structures: a clamped strip of spring steel bends far under a weight and a moment at its tip.
domain: {s: [0, L]}
constants: {L: 0.5, E: 2.1e11, width: 0.02, thickness: 1e-3, I: width * thickness**3 / 12}
inputs:
  weight: {range: [1, 7]}
  moment: {range: [-0.2, 0.2]}
outputs: [angle, X, Y]
equations:
  bending: E * I * angle_ss = -weight * cos(angle)
  along: X_s = cos(angle)
  down: Y_s = sin(angle)
  clamp: angle(0) = 0
  tip: E * I * angle_s(L) = moment
  origin_x: X(0) = 0
  origin_y: Y(0) = 0
