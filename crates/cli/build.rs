//! Tells the tests which programs there are, so that those that need one show as ignored without.

fn main() {
    for (variable, flag) in [
        ("SEALSTORE_GRPCURL", "grpcurl"),
        ("SEALSTORE_MINIO", "minio"),
        ("SEALSTORE_NBD_CLIENTS", "nbd_clients"),
        ("SEALSTORE_RCLONE", "rclone"),
        ("SEALSTORE_RESTIC", "restic"),
        ("SEALSTORE_SEAWEEDFS", "seaweedfs"),
        ("SGX_SDK", "sgx_sdk"),
    ] {
        println!("cargo::rustc-check-cfg=cfg({flag})");
        println!("cargo::rerun-if-env-changed={variable}");
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            println!("cargo::rustc-cfg={flag}");
        }
    }
}
