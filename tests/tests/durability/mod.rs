//! Power cuts, failing disks and full disks, simulated under the real write order.

mod campaign;
mod crashes;
mod fan_out;
mod full_disk;
mod machine;
mod promises;
mod storage;
mod stripes;
mod verify;
mod volumes;
mod workload;

/// What went wrong. The campaign's own tests expect some.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise().into()) }
}
