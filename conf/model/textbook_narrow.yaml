# The textbook's steady networks: four tanh layers of 32, and no scaling.
name: deeponet
branch: plain
branch_width: 32
branch_depth: 4
width: 32
depth: 4
scaled: false
