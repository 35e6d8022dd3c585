# Adam at a constant 1e-3.
name: adam
_target_: torch.optim.Adam
lr: 1e-3
gamma: 1
options: {fused: true}
