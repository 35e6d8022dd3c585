# The data's own principal modes, with a linear, kernel, network or convolution branch.
name: pod
