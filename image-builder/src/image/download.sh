#!/bin/sh
# Unpacks KERNEL_PACKAGE, if set, and EXTRA_PACKAGES into EXTRAS without installing them, which
# would pull in an initramfs generator and let `apt upgrade` replace the kernel.
set -eu
[ -z "${MMDEBSTRAP_APT_CONFIG:-}" ] || export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
cd "$EXTRAS"

kernel=
[ -z "$KERNEL_PACKAGE" ] || kernel=$(apt-cache depends "$KERNEL_PACKAGE" |
    awk '$1 == "Depends:" && $2 ~ /^linux-image-/ { print $2; exit }')
# shellcheck disable=SC2086 # a list of words
apt-get --quiet -o APT::Sandbox::User=root download ${kernel:-$KERNEL_PACKAGE} $EXTRA_PACKAGES

for package in *.deb; do
    dpkg-deb --extract "$package" .
    { dpkg-deb --field "$package" Package Version Architecture && echo; } >>status
    rm "$package"
done
