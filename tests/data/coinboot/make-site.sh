#!/bin/bash
# Writes a site as Coinboot's develop line lays it out, into the directory `old`. ROOT is an
# image's SquashFS, which lends a program.
set -euo pipefail
mkdir -p old/server/{boot,conf/{dnsmasq,environment}} old/plugins/{enabled,available,cache,src/tools}
ln -s ../plugins/enabled old/server/plugins
ln -s server/conf old/conf
ln -s /var/lib/tftpboot/coinboot-vmlinuz-5.11.0-46-generic old/server/boot/vmlinuz
touch old/plugins/enabled/.keep old/plugins/available/spare.tar.gz

printf '%s\r\n' 'dhcp-range=10.77.3.10,10.77.3.100,6h' 'dhcp-option=option:router, 10.77.0.2' \
    'dhcp-option=option:dns-server, 10.77.0.3' 'tftp-max=4096' 'dhcp-option=option:mtu,9000' \
    >old/server/conf/dnsmasq/coinboot.conf
cat >old/server/boot/coinboot.ipxe <<'END'
#!ipxe
kernel http://${next-server}/vmlinuz coinboot-server=http://${next-server} initrd=initramfs ignore_loglevel console=tty0 console=ttyS0 net.ifnames=0 zram amdgpu.vm_fragment_size=9
END
printf 'RELEASE=latest\nCOINBOOT_SERVER_IP=10.77.0.1\nPOOL=first\nGPU_MAX_ALLOC_PERCENT=100' >old/server/conf/environment/default.env
cat >old/server/conf/environment/miner <<'END'
POOL='tcp://pool:1'
WORKERNAME=$(hostname)
MINER_OPTIONS="-P ${POOL} \
-w ${WORKERNAME}"
END

# Packs the directory `tree` with GNU tar's options, and starts a new one.
pack() {
    tar -C tree -czf "old/plugins/enabled/$1" "${@:2}"
    rm -r tree
}
put() {
    install -D --mode="${3:-644}" /dev/stdin "tree/$1" <<<"$2"
}

# Relative names, with directories, a lib/ among them, and Ubuntu's whole list of users.
put lib/systemd/system/miner.service $'[Service]\nType=oneshot\nUser=miner\nEnvironmentFile=/etc/environment\nExecStart=/opt/app/run/mine'
put opt/app/run/mine $'#!/bin/sh\necho "$MINER_OPTIONS $(cat /etc/miner.conf)" >/var/lib/miner/said' 755
put etc/miner.conf first
put etc/passwd $'root:x:0:0::/root:/bin/sh\nubuntu:x:1000:1000::/home/ubuntu:/bin/sh\nminer:x:998:998::/:/bin/sh'
put etc/shadow $'root:known:19000::::::\nubuntu:known:19000::::::\nminer:*:19000::::::'
put etc/group $'ubuntu:x:1000:\nminer:x:998:\nvideo:x:44:miner'
put etc/ssh/ssh_host_rsa_key shared
put tmp/dpkg_status $'Package: miner\nStatus: install ok installed\nArchitecture: amd64\nVersion: 0.18\nMaintainer: Test\nDescription: Test\n\nPackage: bash\nStatus: install ok installed\nArchitecture: amd64\nVersion: 5.0-6ubuntu1'
put var/lib/dpkg/info/miner.list /opt/app/run/mine
mkdir -p tree/etc/systemd/system/multi-user.target.wants
ln -s /lib/systemd/system/miner.service tree/etc/systemd/system/multi-user.target.wants
install -d -o 998 -g 998 tree/var/lib/miner
chmod 700 tree/etc
pack coinboot_eth_miner_v0.18.0_20210101.1200.tar.gz .

# Absolute names, no directories and no dpkg_status. It overrides the one before, and an ordinary
# user has packed it.
put etc/miner.conf second
put etc/hosts '10.0.0.1 pool'
pack 'site tweaks.tar.gz' --owner=1000 --group=1000 --absolute-names --transform 's,^,/,' --format=posix \
    --pax-option=SCHILY.xattr.com.apple.quarantine:=1 etc/miner.conf etc/hosts

put usr/lib/modules/5.11.0-46-generic/updates/dkms/amdgpu.ko module
put usr/lib/x86_64-linux-gnu/libancient.so.1 'no use to another plugin, once this one is refused'
pack coinboot_amdgpu_pro_20.50-1234664_20210101.1200.tar.gz usr

put lib/x86_64-linux-gnu/libc.so.6 "Ubuntu's"
pack coinboot_upgraded_1_20210101.1200.tar.gz lib

put lib/firmware/amdgpu/polaris10_mc.bin tuned
pack coinboot_timings_1_20210101.1200.tar.gz lib

mkdir -p tree/usr/bin
unsquashfs -cat "$ROOT" usr/bin/ls | sed 's/libselinux.so.1/libancient.so.1/' >tree/usr/bin/needy
pack coinboot_needy_1_20210101.1200.tar.gz usr

head -c 200 old/plugins/enabled/coinboot_needy_* >old/plugins/enabled/cut.tar.gz

echo from-src >old/plugins/src/tools/extra.txt
cat >old/plugins/src/tools/needy.yaml <<'END'
plugin: Needy tool
archive_name: needy
version: 21.50
description: Uses what Coinboot gives a recipe
maintainer: Test
source: none
run: |
  sudo -E mkdir -p /opt/bootstrap /usr/lib/x/sys /usr/src/x /root/.cache
  read -r swallowed || true
  echo "$PWD $KERNEL_RELEASE $(locale charmap) $UNSET$(cat /mnt/src/tools/extra.txt)" >/opt/bootstrap/facts
  touch /usr/lib/x/sys/y.h /usr/src/x/y.c /root/.cache/x /mnt/cache/download
  apt install wget --yes --no-install-recommends
  wget --version | bzip2 | xz >/dev/null
  /bin/nc -h
  echo key | sudo apt-key add -
  touch /home/ubuntu/notes && chown ubuntu: /home/ubuntu/notes
  useradd --system --groups video needy
  chown needy: /opt/bootstrap
END
printf 'archive_name: broken\nrun: [' >old/plugins/src/broken.yaml
printf 'run:\n  timeout: 5m\n' >old/plugins/src/tools/.golangci.yml
