#!/bin/sh
# An mmdebstrap hook. Unpacks the kernel and EXTRA_PACKAGES into EXTRAS without installing them,
# which would pull in an initramfs generator and let `apt upgrade` replace the kernel.
set -eu
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
cd "$EXTRAS"

kernel=$(apt-cache depends "$KERNEL_PACKAGE" |
    awk '$1 == "Depends:" && $2 ~ /^linux-image-/ { print $2; exit }')
# shellcheck disable=SC2086 # a list of words
apt-get --quiet -o APT::Sandbox::User=root download "${kernel:-$KERNEL_PACKAGE}" $EXTRA_PACKAGES

for package in *.deb; do
    dpkg-deb --extract "$package" .
    { dpkg-deb --field "$package" Package Version Architecture && echo; } >>status
    rm "$package"
done
