#!/bin/bash
# Adds the named modules, and all that they need, from the package of the image's kernel. The
# image itself keeps only what its profile names.
set -euo pipefail
cd /tmp
apt-get download "linux-image-$KERNEL_RELEASE" || {
    echo "If Debian has replaced this kernel, run: rigboot image build --refresh"
    exit 1
}
modules=/usr/lib/modules/$KERNEL_RELEASE
dpkg-deb --extract "linux-image-$KERNEL_RELEASE"_*.deb kernel
cp --recursive "$modules/." "kernel$modules"
depmod --basedir /tmp/kernel/usr "$KERNEL_RELEASE"
modprobe --dirname /tmp/kernel/usr --set-version "$KERNEL_RELEASE" --show-depends --all "$@" |
    awk '$1 == "insmod" { print $2 }' |
    while read -r module; do
        target="/usr/lib/modules/${module#*/lib/modules/}"
        [ -e "$target" ] || install -D --mode=644 "$module" "$target"
    done
depmod "$KERNEL_RELEASE"

[ -z "${DESTDIR:-}" ] || find "$modules" -type f -cnewer "$0" -exec cp --parents {} "$DESTDIR" \;
