#!/bin/sh
# Renders this subtask's band of the picture or, for a spot check, one part of the band.
set -eu
rows=$PARAMETER_BAND_ROWS part=${RIGBOOT_PART:-0} parts=${RIGBOOT_PARTS:-1}
top=$((RIGBOOT_SUBTASK * rows + rows * part / parts))
end=$((RIGBOOT_SUBTASK * rows + rows * (part + 1) / parts))

# POV-Ray counts rows from 1, and takes an end row of 1 for all of the picture.
povray scene.pov -D -GD -GS -V +WT1 +FP +Oall.ppm \
    "+W$PARAMETER_WIDTH" "+H$((RIGBOOT_SUBTASKS * rows))" "+SR$((top + 1))" "+ER$((end > 1 ? end : 2))"
pamcut -top "$top" -height $((end - top)) all.ppm >band.ppm
pnmtopng -force band.ppm >band.png
