# The textbook's map: space as it is, and sin and cos of m pi t without t itself.
name: fourier_time
_target_: opnet.model.features.fourier_time
