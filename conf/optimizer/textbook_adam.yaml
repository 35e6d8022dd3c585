# Adam at 1e-3, halved every 5,000 steps.
name: adam
_target_: torch.optim.Adam
lr: 1e-3
step_size: 5000
gamma: 0.5
options: {fused: true}
