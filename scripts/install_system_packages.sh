#!/bin/sh
# Install what the build lacks with apt or dnf, as root or through a sudo that asks no password.
# Without root, unpack apt's liburing and libnuma into build/libraries, where setup.py finds them.
# Failing that, or with INSTALL_SYSTEM_PACKAGES=no, name the packages and go on if the build can.
set -eu

CC=${CC:-cc}
PYTHON=${PYTHON:-python3}
unpacked=$(cd "$(dirname "$0")/.." && pwd)/build/libraries

has() {
    command -v "$1" >/dev/null
}

# need DEBIAN_PACKAGE FEDORA_PACKAGE
need() {
    if has dnf; then missing="$missing $2"; else missing="$missing $1"; fi
}

find_missing() {
    missing=
    has "${CC%% *}" || need build-essential gcc
    "$PYTHON" -c 'import ensurepip' 2>/dev/null || need python3-venv python3-pip
    include=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("include"))' 2>/dev/null) ||
        include=
    [ -e "$include/Python.h" ] || need python3-dev python3-devel
    essential=$missing

    flags="-idirafter $unpacked/usr/include -L$unpacked/usr/lib/$(uname -m)-linux-gnu"
    features=$(CC=$CC CFLAGS="${CFLAGS:-} $flags" "$(dirname "$0")/probe_features.sh")
    case $features in *-luring*) ;; *) need liburing-dev liburing-devel ;; esac
    case $features in *-lnuma*) ;; *) need libnuma-dev numactl-devel ;; esac
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi
}

# One at a time, because an older distribution may not have liburing at all.
install_missing() {
    echo "Installing system packages:$missing"
    if has dnf; then
        for package in $missing; do
            as_root dnf install -y -q "$package" || true
        done
    elif has apt-get; then
        as_root apt-get update -qq || true
        for package in $missing; do
            as_root env DEBIAN_FRONTEND=noninteractive \
                apt-get install -y -qq --no-install-recommends "$package" >/dev/null || true
        done
    fi
}

unpack_libraries() (
    mkdir -p "$unpacked" && cd "$unpacked"
    for package in $missing; do
        case $package in lib*) ;; *) continue ;; esac
        echo "Unpacking $package into $unpacked"
        # The shared object is in a package whose name varies, such as liburing2.
        runtime=$(apt-cache depends "$package" | grep -o "${package%-dev}[0-9][0-9a-z]*" | head -n 1)
        apt-get download -qq "$package" "$runtime" || true
    done
    for archive in *.deb; do dpkg-deb --extract "$archive" . || true; done
)

find_missing
if [ -n "$missing" ] && [ "${INSTALL_SYSTEM_PACKAGES:-yes}" != no ]; then
    if as_root true 2>/dev/null; then
        install_missing
    elif has apt-get; then
        unpack_libraries
    fi
    find_missing
fi

if [ -n "$essential" ]; then
    echo "The build needs a C compiler ($CC), and $PYTHON with its headers and venv module." >&2
    echo "Install these system packages, or set CC or PYTHON:$essential" >&2
    exit 1
elif [ -n "$missing" ]; then
    echo "Building with slower fallbacks. To avoid them, install these system packages:$missing" >&2
    echo "Without root, in a conda environment: conda install -c conda-forge liburing libnuma" >&2
fi
