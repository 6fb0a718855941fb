#!/bin/sh
# Build an sdist, and from it a wheel that carries liburing and libnuma and their licence notices.
# With micromamba it is built against glibc 2.28. Without, it needs this machine's glibc.
set -eu

GLIBC=2.28
machine=$(uname -m)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
toolchain=$work/toolchain

# The libraries and Python come from there too, or this machine's glibc would get in through them.
use_conda_forge() {
    case $machine in x86_64) subdir=linux-64 ;; *) subdir=linux-$machine ;; esac
    micromamba create --quiet --yes --prefix "$toolchain" --override-channels -c conda-forge \
        "gcc_impl_$subdir=14" "sysroot_$subdir=$GLIBC" python=3.10 pip liburing libnuma || {
        echo "micromamba could not install the toolchain. To build with this machine's own, run" \
            "make wheel WHEEL_TOOLCHAIN=host" >&2
        exit 1
    }
    python=$toolchain/bin/python
    platform=manylinux_$(echo $GLIBC | tr . _)_$machine
    export CC="$toolchain/bin/$machine-conda-linux-gnu-gcc"
    export LDSHARED="$CC -shared" CPPFLAGS="-isystem $toolchain/include"
    export LDFLAGS="-L$toolchain/lib -Wl,-rpath,$toolchain/lib"
    unset CFLAGS CPATH C_INCLUDE_PATH LIBRARY_PATH LD_LIBRARY_PATH
}

use_host() {
    echo "Building with this machine's toolchain$1, so the wheel may need its" \
        "$(getconf GNU_LIBC_VERSION). With micromamba on PATH it is built for glibc $GLIBC." >&2
    python=python
    platform=auto
}

# conda_notices PACKAGE: the folder in micromamba's cache that has them.
conda_notices() {
    python -c 'import json, sys; print(json.load(sys.stdin)["extracted_package_dir"])' \
        <"$(echo "$toolchain/conda-meta/$1"-[0-9]*.json)" | sed 's|$|/info/licenses|'
}

# copy_notice LIBRARY SOURCE_URL HOST_CANDIDATE...
copy_notice() {
    library=$1 source=$2
    shift 2
    if ! ls "$root/fastoffload.libs/$library"* >/dev/null 2>&1; then
        echo "This wheel was built without $library and will use the slower fallback." >&2
        return
    fi
    if [ -d "$toolchain" ]; then set -- "$(conda_notices "$library")"/*; fi
    folder=$(echo "$root"/*.dist-info)/licenses/$library
    mkdir -p "$folder"
    for notice in "$@"; do
        if [ -f "$notice" ]; then cp "$notice" "$folder/"; fi
    done
    if rmdir "$folder" 2>/dev/null; then
        echo "Found no licence notice for $library: add one before distributing this wheel." >&2
    else
        echo "$source" >"$folder/SOURCE"
    fi
}

case ${WHEEL_TOOLCHAIN:-auto} in
host) use_host "" ;;
conda-forge) use_conda_forge ;;
auto)
    if command -v micromamba >/dev/null; then
        use_conda_forge
    else
        use_host " for lack of micromamba"
    fi
    ;;
*)
    echo "WHEEL_TOOLCHAIN=$WHEEL_TOOLCHAIN is not known. Use auto, conda-forge or host." >&2
    exit 2
    ;;
esac

export BUNDLED_BY_AUDITWHEEL=1 # Or setup.py would copy the libraries itself.
python -m build --sdist --outdir "$work/built"
"$python" -m pip wheel --no-deps --no-cache-dir --wheel-dir "$work/built" "$work"/built/*.tar.gz
auditwheel repair --plat "$platform" --only-plat --wheel-dir "$work/repaired" "$work"/built/*.whl
wheel unpack --dest "$work/unpacked" "$work"/repaired/*.whl
root=$(echo "$work"/unpacked/*)

copy_notice liburing https://github.com/axboe/liburing \
    /usr/share/doc/liburing-dev/copyright /usr/share/licenses/liburing/*
copy_notice libnuma https://github.com/numactl/numactl \
    /usr/share/doc/libnuma-dev/copyright /usr/share/common-licenses/LGPL-2.1 \
    /usr/share/licenses/numactl*/*

wheel pack --dest-dir "$work" "$root"
auditwheel show "$work"/*.whl
abi3audit --strict --summary "$work"/*.whl

mkdir -p dist
rm -f dist/fastoffload-*.whl dist/fastoffload-*.tar.gz
cp "$work"/built/*.tar.gz "$work"/*.whl dist/
ls dist/fastoffload-*
