# The problem's reference, or else the first of opnet's own solvers that passes its checks.
name: auto
