"""The fits of model=mesh, whose trunk lies on the finite elements of the solver."""
