# Exact zero values at the ends in space, as in the textbook; penalties for the rest.
name: envelope
