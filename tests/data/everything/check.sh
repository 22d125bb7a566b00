#!/bin/bash
# Run on a node that has the plugin beside this file.
set -euxo pipefail
cd /opt/everything

[ "$(stat -c '%U %a' .)" = 'worker 2750' ]
[ "$(stat -c '%U %a %h' tool)" = 'worker 4750 2' ]
[ "$(getcap tool)" = 'tool cap_dac_override,cap_fowner=p' ]
[ "$(getfattr --only-values -n user.note run/file)" = kept ]
[ "$(readlink dangling)" = nowhere ]
[ "$(cat after-reading-input)" = "$(uname -r)" ]
[ -L /lib ]
[ ! -e /usr/share/common-licenses ]
[ ! -e /usr/sbin/update-ca-certificates ]
[ ! -e /.dockerenv ]

dpkg -l attr | grep '^ii'
[ "$(dpkg -l | grep -c ca-certificates)" = 0 ]
faults=$(dpkg --audit)
[ -z "$faults" ]

# apt installs this only if it believes in the plugin's package.
mkdir -p /tmp/probe/DEBIAN
printf '%s\n' 'Package: probe' 'Version: 1' 'Architecture: all' 'Depends: attr' \
    'Maintainer: Rigboot' 'Description: probe' >/tmp/probe/DEBIAN/control
dpkg-deb --build /tmp/probe /tmp/probe.deb
apt-get install --yes /tmp/probe.deb
dpkg -l probe | grep '^ii'
