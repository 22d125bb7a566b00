#!/bin/sh
# A power.hook for PDUs that switch by HTTP as Tasmota does. An outlet is written HOST:NUMBER.
set -eu
[ "$1" = cycle ] || exit 2
host=${2%:*}
number=${2##*:}

switch() {
    curl --silent --show-error --fail --max-time 10 "http://$host/cm?cmnd=Power$number%20$1" >/dev/null
}

switch Off
# Power supplies hold their charge for some seconds.
sleep "${OFF_SECONDS:-10}"
switch On
