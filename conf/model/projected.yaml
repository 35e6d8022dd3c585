# Solves the equations in the basis of some solved cases' own modes, for each case: a reduced-basis model.
name: projected
