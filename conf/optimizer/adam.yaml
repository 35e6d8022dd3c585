# Adam on a step schedule.
name: adam
_target_: torch.optim.Adam
options: {fused: true}
