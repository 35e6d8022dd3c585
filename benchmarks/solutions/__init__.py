"""Independent solutions of the problems in examples/. Each module is one set of problems."""
