#!/bin/sh
set -eu
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
    systemctl disable --now rigboot.service rigboot-slurm.service rigboot-daily.timer || true
fi
