# Keys, types and ranges are in opnet/config/schema.py. A setting left at null is derived from the problem.
defaults:
  - schema
  - _self_
  - problem: wave
  - features: auto
  - constraint: auto
  - loss: auto
  - optimizer: auto
  - model: auto
  - experiment: null
