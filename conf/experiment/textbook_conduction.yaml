# @package _global_
# The textbook's rod: ten temperatures, tested at an eleventh.
defaults:
  - override /problem: conduction
  - override /features: identity
  - override /constraint: soft
  - override /loss: textbook_data
  - override /optimizer: textbook_slow
  - override /model: textbook_narrow

p: 16
steps: 2000
dtype: float32
data:
  train_at: {T_bc: [10, 20, 30, 40, 50, 70, 80, 90, 100, 110]}
  test_at: {T_bc: [60]}
