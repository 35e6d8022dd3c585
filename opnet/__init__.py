"""Train DeepONets from equations, data or both."""
