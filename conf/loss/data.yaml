# Fit the record.
name: data
