#!/bin/sh
# Builds iPXE from Debian's source package in /work. The files beside this script are Rigboot's
# changes, and the loaders and their whole source go into /out.
set -eu
changes=$(dirname "$0")
mkdir /out
cd /work

# apt has checked these files against the archive's signature.
dpkg-source --no-check --extract ./*.dsc ipxe
cd ipxe
version=$(dpkg-parsechangelog --show-field Version)
echo "$version" >/out/version

cp -R "$changes" rigboot
patch --strip=1 <rigboot/undi.patch
cp rigboot/sha256sum.c src/hci/commands/
cat >>src/config/config.c <<'EOF'
REQUIRE_OBJECT ( sha256sum );
EOF
# Debian's own settings add a frame buffer, HTTPS and NFS, which cost time to load.
cat >src/config/local/general.h <<'EOF'
#define VLAN_CMD
#define REBOOT_CMD
#undef NET_PROTO_IPV6
#undef IMAGE_PNG
#undef IWMGMT_CMD
#undef CRYPTO_80211_WEP
#undef CRYPTO_80211_WPA
#undef CRYPTO_80211_WPA2
EOF
cat >src/config/local/console.h <<'EOF'
#define CONSOLE_SYSLOG
#undef LOG_LEVEL
#define LOG_LEVEL LOG_ALL
EOF
cat >src/config/local/settings.h <<'EOF'
#define CPUID_SETTINGS
EOF

# iPXE's licence grants the source to whoever has the loaders.
tar --create --xz --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner \
    --mode=go=u-w --exclude=.pc --file /out/ipxe-source.tar.xz --directory .. ipxe

# The self-tests and the wireless drivers would only take time to compile.
rm -r src/tests
cd src
targets='bin/undionly.kpxe bin/ipxe.pxe bin-x86_64-efi/snponly.efi bin-x86_64-efi/ipxe.efi'
for platform in bin/ bin-x86_64-efi/; do
    # shellcheck disable=SC2046,SC2086 # lists of words
    HOST_CFLAGS=-O2 make --silent --jobs="$(nproc)" NO_WERROR=1 EXTRA_CFLAGS=-g0 SRCDIRS_INSEC= VERSION="$version+rigboot" \
        EMBED=../rigboot/embedded.ipxe $(printf '%s\n' $targets | grep "^$platform")
done
# shellcheck disable=SC2086 # a list of words
cp $targets /out
