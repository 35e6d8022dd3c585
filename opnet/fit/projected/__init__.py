"""The fit of model=projected: a basis from solved cases, and the equations in that basis."""
