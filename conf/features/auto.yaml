# Chosen from the equations or the record.
name: auto
