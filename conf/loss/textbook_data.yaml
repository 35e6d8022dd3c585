# The plain mean squared error.
name: data
scaled: false
