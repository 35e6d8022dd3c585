# @package _global_
# The textbook's cantilever, from data.
defaults:
  - override /problem: beam
  - override /features: identity
  - override /constraint: soft
  - override /loss: textbook_data
  - override /optimizer: textbook_constant
  - override /model: textbook_narrow

p: 16
steps: 5000
dtype: float32
