#!/bin/sh
# Runs `rigboot` in a container, with the settings of .env as its flags.
set -eu

is_on() {
    case $(echo "$2" | tr '[:upper:]' '[:lower:]') in
    yes | true | on | 1) return 0 ;;
    no | false | off | 0 | '') return 1 ;;
    esac
    echo ".env: $1=$2; write yes or no" >&2
    exit 2
}

case ${1:-} in
build-defaults)
    # Later starts need no internet, and leave alone what the operator has built since.
    marker=/var/lib/rigboot/artifacts/.defaults-built
    if [ ! -e "$marker" ]; then
        rigboot image build
        for plugin in $(echo "${PLUGINS:-amdgpu nvidia}" | tr '[:upper:],' '[:lower:] ') pog-miner; do
            [ "$plugin" = none ] || rigboot plugin build "$plugin"
        done
        touch "$marker"
    fi
    exit
    ;;
login)
    # A user's sandbox may mount a /proc only if some mount shows all of it, and Docker covers parts.
    install -d -m 0700 /run/whole
    install -d /run/whole/proc
    mount -t proc proc /run/whole/proc
    ;;
# Slurm runs no job as root. sbatch stays root, so that it can read the caller's script.
sbatch) shift && HOME=/tmp exec sbatch --uid=rigboot-user --gid=rigboot-user "$@" ;;
srun) HOME=/tmp exec setpriv --reuid=rigboot-user --regid=rigboot-user --clear-groups "$@" ;;
scancel | scontrol | sinfo | squeue) exec "$@" ;;
serve | check | doctor)
    [ -z "${INTERFACE:-}" ] || set -- "$@" --interface "$INTERFACE"
    [ -z "${RANGE:-}" ] || set -- "$@" --range "$RANGE"
    if is_on PROXY "${PROXY:-}"; then set -- "$@" --proxy; fi
    if is_on ALLOW_OTHER_DHCP "${ALLOW_OTHER_DHCP:-}"; then set -- "$@" --allow-other-dhcp; fi
    ;;
esac
exec rigboot "$@"
