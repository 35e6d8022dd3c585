"""The fit of a POD-DeepONet in closed form, to stored or solved cases: its modes and its branch."""
