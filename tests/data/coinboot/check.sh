#!/bin/bash
# Run on a node of the imported site.
set -euxo pipefail
[ "$(systemctl is-system-running)" = running ]
ip -4 address show eth0 | grep 'inet 10.77.3.10/'
ip route | grep 'default via 10.77.0.2'
grep -x 'nameserver 10.77.0.3' /run/systemd/resolve/resolv.conf
grep amdgpu.vm_fragment_size=9 /proc/cmdline

printenv GPU_MAX_ALLOC_PERCENT | grep -x 100
[ "$(cat /var/lib/miner/said)" = "-P tcp://pool:1 -w $(hostname) second" ]
[ -L /lib ]
[ "$(stat -c %a /etc)" = 755 ]
dpkg -l miner | grep '^ii'
dpkg -l bash | grep '^ii' | grep -v ubuntu
[ "$(grep -c known /etc/shadow || true)" = 0 ]
[ ! -e /etc/ssh/ssh_host_rsa_key ]

[ "$(cat /opt/bootstrap/facts)" = "/mnt/build $(uname -r) UTF-8 from-src" ]
wget --version
nc -h
[ "$(stat -c %U /home/ubuntu/notes /etc/miner.conf | xargs)" = 'ubuntu root' ]
[ -e /usr/lib/x/sys/y.h ]
[ -z "$(ls -d /usr/src/x /root/.cache /mnt/* 2>/dev/null || true)" ]

# Three plugins each brought a user, two of them with the same number and one with the image's.
[ "$(stat -c %U:%G /var/lib/miner /opt/bootstrap /var/lib/native | xargs)" = 'miner:miner needy:needy native:native' ]
repeated=$(cut -d : -f 3 /etc/passwd | sort | uniq --repeated)
[ -z "$repeated" ]
getent group video | grep ':miner,native,needy$'
[ "$(stat -c '%G %a' /etc/shadow)" = 'shadow 640' ]
[ "$(systemctl is-active native.service)" = active ]
