"""The figures of a run: `staging` picks what to show, and a second process draws it."""
