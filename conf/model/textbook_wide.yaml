# The textbook's networks in space and time: four tanh layers of 64, and no scaling.
name: deeponet
branch: plain
branch_width: 64
branch_depth: 4
width: 64
depth: 4
scaled: false
