#!/bin/sh
set -eu
[ "$1" = configure ] || exit 0

getent passwd rigboot >/dev/null ||
    useradd --system --user-group --home-dir /var/lib/rigboot --no-create-home --shell /usr/sbin/nologin rigboot
# The package owns nothing in here, so no removal touches it.
mkdir -p /var/lib/rigboot/config

if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    deb-systemd-invoke try-restart rigboot.service rigboot-slurm.service rigboot-login.service \
        rigboot-nfs.service rigboot-gateway.service rigboot-hosts.service || true
fi
