# @package _global_
# The textbook's string, from a short record and the wave equation.
defaults:
  - override /problem: wave
  - override /features: fourier_time
  - override /constraint: envelope
  - override /loss: textbook_hybrid
  - override /optimizer: textbook_adam
  - override /model: textbook_wide

p: 64
steps: 20000
dtype: float32
w_phys: 10
