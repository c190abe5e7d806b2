# shellcheck shell=bash
# What `build` and `check` share: the core as one object file, made with no SDK.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
target=x86_64-unknown-linux-gnu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
    echo "enclave/${0##*/}: $1" >&2
    exit "${2:-1}"
}

# Runs a cargo command on this workspace, with flags that the caller's own do not change.
enclave_cargo() (
    cd "$here" || exit
    # `cargo test` sets these for a test, and ring would be built again for each caller.
    unset OUT_DIR "${!CARGO_MANIFEST_@}" "${!CARGO_PKG_@}"
    commit=$(rustc -vV | sed -n 's/^commit-hash: //p')
    export SEALSTORE_STD_REMAP RUSTC_WRAPPER=$here/rustc-wrapper
    SEALSTORE_STD_REMAP=$(rustc --print sysroot)/lib/rustlib/src/rust=/rustc/$commit
    export CARGO_ENCODED_RUSTFLAGS='' CARGO_INCREMENTAL=0
    # zstd would ask CPUID about BMI2, and the trusted C library has no fortified functions.
    export CFLAGS='-DDYNAMIC_BMI2=0 -DZSTD_TRACE=0 -DNDEBUG -U_FORTIFY_SOURCE -fstack-protector-strong'
    cargo "$1" --release --locked --target "$target" --target-dir "$here/target" "${@:2}"
)

# Writes $work/core.o: all the code that the ECall of a role can reach, short of Intel's own.
build_core() { # ROLE
    enclave_cargo build --package "sealstore-enclave-$1" >&2
    local symbol link=() keep=()
    for symbol in sealstore_call_core sgx_init_crypto_lib sealstore_simulator_mac; do
        link+=("--require-defined=$symbol")
        keep+=("--keep-global-symbol=$symbol")
    done
    for symbol in syscall memcpy memcmp bcmp ring_core_0_17_14__OPENSSL_cpuid_setup; do
        link+=("--wrap=$symbol" "--require-defined=__wrap_$symbol")
    done
    ld --relocatable --gc-sections "${link[@]}" -o "$work/core.o" \
        "$here/target/$target/release/libsealstore_enclave_$1.a"
    objcopy --strip-debug --remove-section=.llvmbc --remove-section=.llvmcmd "${keep[@]}" \
        "$work/core.o"
}
