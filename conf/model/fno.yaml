# A Fourier neural operator, for inputs and outputs on a grid of one to three axes.
name: fno
