# Each basis function is a learned sum of products of the axes' features.
name: spectral
