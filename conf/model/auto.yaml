# Chosen from the equations, or on validation cases for stored data.
name: auto
