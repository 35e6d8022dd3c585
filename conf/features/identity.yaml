# Each coordinate as it is.
name: identity
_target_: opnet.model.features.identity
