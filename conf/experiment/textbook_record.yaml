# @package _global_
# The textbook's string, from a short record alone.
defaults:
  - override /problem: wave
  - override /features: fourier_time
  - override /constraint: envelope
  - override /loss: textbook_data
  - override /optimizer: textbook_adam
  - override /model: textbook_wide

p: 64
steps: 20000
dtype: float32
