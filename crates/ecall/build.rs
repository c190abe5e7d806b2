//! Tells the tests whether there is an SDK, so that those that need one show as ignored without.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(sgx_sdk)");
    println!("cargo::rerun-if-env-changed=SGX_SDK");
    if std::env::var_os("SGX_SDK").is_some_and(|path| !path.is_empty()) {
        println!("cargo::rustc-cfg=sgx_sdk");
    }
}
