# Stored data alone, named by data.train, with no equations.
name: dataset
