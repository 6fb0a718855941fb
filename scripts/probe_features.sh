#!/bin/sh
# Print the macro and the linker flag of each optional library that $CC can use with $CFLAGS.
set -eu

directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT

probe() {
    # shellcheck disable=SC2086 # Both variables may hold several words.
    if ${CC:-cc} ${CFLAGS:-} -D_GNU_SOURCE "$(dirname "$0")/probes/$1.c" "-l$1" \
        -o "$directory/probe" 2>/dev/null; then
        echo "-D$2=1 -l$1"
    fi
}

probe uring FO_HAVE_LIBURING
probe numa FO_HAVE_LIBNUMA
