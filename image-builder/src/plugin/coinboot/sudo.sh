#!/bin/bash
# Recipes run as root, so this only has to drop sudo's options.
user=root
while [[ $1 == -* ]]; do
    case $1 in -u | --user) user=$2 && shift ;; esac
    shift
done
[ "$user" != root ] || exec env "$@"
exec runuser -u "$user" -- env "$@"
