# A trunk whose weights move with the input, for fronts and transport.
name: modulated
