#!/bin/sh
# Print the GPU kernels as PTX. The compiler is pinned, because another would write other text.
set -eu
cd "$(dirname "$0")/.."

CLANG=${CLANG:-clang-19}
if ! command -v "$CLANG" >/dev/null && [ "${INSTALL_SYSTEM_PACKAGES:-yes}" != no ]; then
    [ "$(id -u)" = 0 ] && as_root= || as_root='sudo -n'
    { $as_root apt-get update -qq && $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends clang-19; } >&2 || true
fi
if ! command -v "$CLANG" >/dev/null; then
    echo "The GPU kernels are compiled by clang 19, and $CLANG is not on PATH." >&2
    echo "Install the package clang-19, or name such a compiler in CLANG." >&2
    exit 1
fi

# PTX 6.3 loads on every driver that the core supports. Without -ffp-contract=off the driver would
# fuse multiplications and additions, and the bits would differ from the CPU's. Merging the stores
# of two branches would move a thread's arrays from registers to its stack.
ptx=$("$CLANG" --target=nvptx64-nvidia-cuda -march=sm_70 --cuda-feature=+ptx63 --cuda-path=/none \
    -std=c11 -O3 -ffreestanding -ffp-contract=off -fno-math-errno -fconvergent-functions \
    -mllvm -simplifycfg-sink-common=false -fno-verbose-asm -fno-ident -Wall -Wextra -Werror \
    -Iinclude -Icsrc -S -o - csrc/kernels/gpu.c)
echo "// Generated from gpu.c by \`make ptx\`."
printf '%s\n' "$ptx" | sed -e 's,[[:space:]]*//.*,,' -e 's/[[:space:]]\{1,\}/ /g' -e '/^ *$/d'
