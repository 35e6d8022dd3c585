# The smoothest functions through the recorded points, for training on data alone.
name: kernel
_target_: opnet.model.features.kernel
