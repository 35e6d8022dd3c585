# The function that the problem file names as its `reference`.
name: reference
