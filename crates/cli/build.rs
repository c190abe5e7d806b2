//! Tells the tests whether there is an S3 server, so that those that need one show as ignored without.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(minio)");
    println!("cargo::rerun-if-env-changed=SEALSTORE_MINIO");
    if std::env::var_os("SEALSTORE_MINIO").is_some_and(|path| !path.is_empty()) {
        println!("cargo::rustc-cfg=minio");
    }
}
