#!/bin/sh
# Runs in a container image's tree. Installs the packages named, and then runs DOWNLOAD.
set -eu
for device in 'null c 1 3' 'zero c 1 5' 'full c 1 7' 'random c 1 8' 'urandom c 1 9' 'tty c 5 0'; do
    # shellcheck disable=SC2086 # a name, a type and two numbers
    mknod --mode=666 /dev/$device
done
ln -s /proc/self/fd /dev/fd

# Firmware and NVIDIA's driver are outside main.
for sources in /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources; do
    [ ! -e "$sources" ] ||
        sed -Ei '/^(deb |Components:)/ s/ main( .*)?$/ main contrib non-free non-free-firmware/' "$sources"
done

printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
apt-get update --error-on=any
apt-get install --yes --no-install-recommends -o Dpkg::Options::=--force-confold "$@"

mkdir -p "$EXTRAS/boot"
for kernel in /boot/vmlinuz-*; do
    [ -e "$kernel" ] || continue
    mv "$kernel" "$EXTRAS/boot"
    export KERNEL_PACKAGE=
done
sh -c "$DOWNLOAD"

# With the markers, systemd would believe itself in a container and leave the hardware alone.
rm -rf /.dockerenv /.containerenv /usr/sbin/policy-rc.d /etc/hosts /boot/initrd.img-* /initrd.img* /vmlinuz*
