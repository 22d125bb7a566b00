#!/bin/sh
set -eu
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
    systemctl disable --now rigboot.service rigboot-slurm.service rigboot-login.service rigboot-nfs.service \
        rigboot-gateway.service rigboot-hosts.service rigboot-daily.timer || true
fi
