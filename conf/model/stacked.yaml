# As deeponet, with a branch network of its own for each coefficient.
name: stacked
