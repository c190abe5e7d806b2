//! Tells the tests what this machine has, so that those that need more show as ignored.

fn main() {
    for (variable, flag) in [
        ("SGX_SDK", "sgx_sdk"),
        ("SEALSTORE_CORPUS", "corpus"),
        ("SEALSTORE_MINIO", "minio"),
        ("SEALSTORE_RCLONE", "rclone"),
        ("SEALSTORE_SEAWEEDFS", "seaweedfs"),
    ] {
        println!("cargo::rustc-check-cfg=cfg({flag})");
        println!("cargo::rerun-if-env-changed={variable}");
        if std::env::var_os(variable).is_some_and(|path| !path.is_empty()) {
            println!("cargo::rustc-cfg={flag}");
        }
    }
}
