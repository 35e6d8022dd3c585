# @package _global_
# The textbook's cooling rod, from data.
defaults:
  - override /problem: heat
  - override /features: identity
  - override /constraint: envelope
  - override /loss: textbook_data
  - override /optimizer: textbook_adam
  - override /model: textbook_wide

p: 64
steps: 20000
dtype: float32
