"""The fits of model=stepper: to windows of solved cases, and to the frames of a record."""
