# The data's own principal modes, with a linear, polynomial, kernel, network or convolution branch.
name: pod
