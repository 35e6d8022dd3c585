# Adam at a constant 5e-4.
name: adam
_target_: torch.optim.Adam
lr: 5e-4
gamma: 1
options: {fused: true}
