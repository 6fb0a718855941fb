#!/bin/sh
# Build an sdist, and from it a wheel that carries liburing and libnuma and their licence notices.
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m build --outdir "$work/built"
auditwheel repair --wheel-dir "$work/repaired" "$work"/built/*.whl
abi3audit --strict "$work"/repaired/*.whl
wheel unpack --dest "$work/unpacked" "$work"/repaired/*.whl
root=$(echo "$work"/unpacked/*)
licenses=$(echo "$root"/*.dist-info)/licenses

# copy_notice LIBRARY CANDIDATE...
copy_notice() {
    library=$1
    shift
    if ! ls "$root/fastoffload.libs/$library"* >/dev/null 2>&1; then
        echo "This wheel was built without $library and will use the slower fallback." >&2
        return
    fi
    mkdir -p "$licenses/$library"
    for notice in "$@"; do
        if [ -f "$notice" ]; then cp "$notice" "$licenses/$library/"; fi
    done
    if rmdir "$licenses/$library" 2>/dev/null; then
        echo "Found no licence notice for $library: add one before distributing this wheel." >&2
    fi
}

copy_notice liburing /usr/share/doc/liburing-dev/copyright /usr/share/licenses/liburing/*
copy_notice libnuma /usr/share/doc/libnuma-dev/copyright /usr/share/common-licenses/LGPL-2.1 \
    /usr/share/licenses/numactl*/*

mkdir -p dist
cp "$work"/built/*.tar.gz dist/
wheel pack --dest-dir dist "$root"
