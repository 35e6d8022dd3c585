# Optics, growth from almost nothing: in a Q-switched laser, one photon becomes a pulse of 1e16.
domain: {t: [0, 3e-7]}
constants: {gain: 4e-9, lifetime: 5e-9}
inputs:
  pumped: {range: [1e17, 1.3e17]}
outputs: [photons, atoms]
equations:
  light: photons_t = gain * atoms * photons - photons / lifetime
  inversion: atoms_t = -gain * atoms * photons
  seed: photons(0) = 1
  stored: atoms(0) = pumped
