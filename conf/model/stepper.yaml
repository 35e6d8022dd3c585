# Learns one window of time from solved cases, and repeats it.
name: stepper
