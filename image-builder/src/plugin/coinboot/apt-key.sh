#!/bin/sh
# Debian 13 has no apt-key. Adding a key is what recipes use it for.
set -e
[ "$1" = add ] || { echo "Debian has no \`apt-key $1\`; put the key into /etc/apt/trusted.gpg.d" >&2 && exit 1; }
key=$(mktemp)
cat "$2" >"$key"
ending=gpg
! grep --quiet -e '-----BEGIN PGP' "$key" || ending=asc
install --mode=644 "$key" "/etc/apt/trusted.gpg.d/$(sha256sum "$key" | head -c 16).$ending"
