# Keys, types and ranges are in opnet/config/schema.py. A setting left at null is derived from the problem.
defaults:
  - opnet_schema
  - _self_
  - problem: wave
  - features: auto
  - constraint: auto
  - loss: auto
  - optimizer: auto
  - model: auto
  - solver: auto
  - experiment: null
  - override hydra/job_logging: none

hydra:
  run:
    dir: outputs/${problem.name}/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: outputs/${problem.name}/${now:%Y-%m-%d_%H-%M-%S}
    subdir: ${hydra.job.num}
  job:
    name: opnet
    chdir: false
  # A run writes its own configuration, once it has claimed its folder.
  output_subdir: null
