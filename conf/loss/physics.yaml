# Fit the equations; no solved case enters the loss.
name: physics
