# Fit the record and the equations together.
name: hybrid
