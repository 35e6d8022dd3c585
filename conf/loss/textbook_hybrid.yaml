# The textbook's terms for the string: data, the wave equation over (10 pi)**2, and rest.
name: hybrid
scaled: false
draw: record
cases: 40
points: 103
face_points: 103
weights:
  wave: 1.0265982e-06  # (10 pi)**-4
  shape: 0
