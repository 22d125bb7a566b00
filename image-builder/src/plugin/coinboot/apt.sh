#!/bin/sh
# Stands for apt, apt-get and apt-cache. In Coinboot's root, `apt install wget` needs no package
# lists, since wget is there already. So the first call fetches them, unless it does that itself.
fetched=/tmp/rigboot/lists-fetched
if [ ! -e $fetched ]; then
    touch $fetched
    case " $* " in
    *" update "*) ;;
    # A recipe that installs only its own packages needs no mirror, so a failure is left to apt.
    *) /usr/bin/apt-get update </dev/null >&2 ;;
    esac
fi
exec "/usr/bin/${0##*/}" "$@"
