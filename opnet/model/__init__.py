"""The networks: features, branches, trunks and the operator that joins them."""
