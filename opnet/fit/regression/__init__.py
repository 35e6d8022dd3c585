"""The fit of a POD-DeepONet to stored data: its modes, and its branch in closed form."""
