//! Generates the Rust types with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const SERVICE: &str = "sealstore/v1/service.proto";
const MESSAGES: [&str; 7] = [
    SERVICE,
    "sealstore/v1/authority.proto",
    "sealstore/v1/keys.proto",
    "sealstore/v1/session.proto",
    "sealstore/internal/ecall.proto",
    "sealstore/internal/ocall.proto",
    "sealstore/internal/stored.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=sealstore");
    let mut config = prost_build::Config::new();
    config
        .bytes(["."])
        .skip_debug([".sealstore.internal.Keyring", ".sealstore.internal.KeyServerSecrets"]);
    if env::var_os("CARGO_FEATURE_GRPC").is_some() {
        // The daemon serves the streams without this code, so its trait need not demand them.
        let service = tonic_prost_build::configure().generate_default_stubs(true);
        config.service_generator(service.service_generator());
        let out = PathBuf::from(env::var("OUT_DIR")?);
        fs::write(out.join("service.bin"), protox::compile([SERVICE], ["."])?.encode_to_vec())?;
    }
    Ok(config.compile_fds(protox::compile(MESSAGES, ["."])?)?)
}
