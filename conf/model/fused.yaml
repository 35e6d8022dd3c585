# One network on input and point together: the baseline without the split.
name: fused
