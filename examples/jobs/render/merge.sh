#!/bin/sh
# Stacks the bands into one picture.
set -eu
for band in $(seq 0 $((RIGBOOT_SUBTASKS - 1))); do
    pngtopnm "subtasks/$band/band.png" >"$band.ppm"
    set -- "$@" "$band.ppm"
done
pnmcat -topbottom "$@" >picture.ppm
pnmtopng picture.ppm >picture.png
