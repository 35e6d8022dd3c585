# Whatever the problem supports best.
name: auto
