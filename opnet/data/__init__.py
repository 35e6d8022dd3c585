"""Files to named arrays, and arrays to cases."""
