#!/bin/sh
# Compile every C file of the extension with GCC 8 and glibc 2.28, as RHEL 8 has them.
# The arguments are the compiler's flags. `make check-gcc8` passes them.
set -eu

toolchain=${GCC8_PREFIX:-build/gcc8}
compiler=$toolchain/bin/x86_64-conda-linux-gnu-gcc
[ -x "$compiler" ] || micromamba create --quiet --yes --prefix "$(realpath -m "$toolchain")" \
    --override-channels -c conda-forge gcc_impl_linux-64=8.5 sysroot_linux-64=2.28

# The system's folders come last, for the headers of liburing, libnuma and Python. With less
# optimisation the kernels compile in a fraction of the time, and still need each builtin.
printf '%s\n' csrc/*/*.c bench/*.c | xargs -P "$(nproc)" -I{} "$compiler" "$@" -Og -Werror \
    -idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu -S {} -o /dev/null
