#!/bin/sh
# How many basis functions does the string need, and how much weight on its physics?
# Usage: scripts/sweep_wave.sh FOLDER [OVERRIDES], for example with hydra/launcher=joblib or seed=0,1,2.
set -eu
folder=${1:?Name a folder for the sweep.}
shift

# A job that fails is in the report too, so only a refused sweep (status 2) stops here.
status=0
opnet train -m problem=wave loss=hybrid p=8,16,32,64 w_phys=0,0.1,1,10 "hydra.sweep.dir=$folder" "$@" || status=$?
[ "$status" -eq 2 ] || opnet report "$folder"
exit "$status"
