# The method of lines with error control, for problems that evolve in t from their initial conditions.
name: marching
