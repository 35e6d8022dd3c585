# Heat: a granite table on an insulating mat, with cooled sides and an uneven temperature on top.
domain: {x: [0, L], y: [0, W], z: [0, H]}
constants: {L: 0.9, W: 0.6, H: 0.25, room: 293}
inputs:
  top: {over: [x, y], sensors: 25, family: sine, modes: 3, amplitude: 5 / k**2, mean: 293}
outputs: [T]
equations:
  steady: T_xx + T_yy + T_zz = 0
  surface: T(x, y, H) = top(x, y)
  mat: T_z(x, y, 0) = 0
  left: T(0, y, z) = room
  right: T(L, y, z) = room
  front: T(x, 0, z) = room
  back: T(x, W, z) = room
