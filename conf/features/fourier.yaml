# Each coordinate with its sines and cosines; exactly periodic where the problem is.
name: fourier
_target_: opnet.model.features.fourier
