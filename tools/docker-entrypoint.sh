#!/bin/sh
# Flags go to sg2-train, and anything else is a command. Either runs as the owner of the mounted folder, so that
# what it writes there is not root's.
set -eu

case "${1:--}" in
-*) set -- sg2-train "$@" ;;
esac

user=$(id -u)
if [ "$user" = 0 ] && [ "$(stat -c %u .)" != 0 ]; then
    user=$(stat -c %u .)
    set -- setpriv --reuid "$user" --regid "$(stat -c %g .)" --keep-groups "$@"
fi

export USER="${USER:-uid$user}" # torch asks for a name, and /etc/passwd has none
exec "$@"
