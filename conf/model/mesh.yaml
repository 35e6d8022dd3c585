# The principal modes of solved cases on the finite-element solver's own mesh, with a closed-form branch.
name: mesh
