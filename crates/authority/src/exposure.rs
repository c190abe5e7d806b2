//! Which changes of an enclave policy stop trusting something that may know a secret.

use sealstore_proto::v1::{EnclavePolicy, Exposure};

/// What `old` let hold secrets and `new` does not. It can still open all that it has sealed.
pub fn newly_refused(old: &EnclavePolicy, new: &EnclavePolicy) -> impl Iterator<Item = Exposure> {
    // The first pin only writes down what the owner sees.
    let raises_evaluation = (1..new.min_tcb_evaluation).contains(&old.min_tcb_evaluation);
    let is_stricter = raises_evaluation
        || drops(&old.tcb_statuses, &new.tcb_statuses)
        || drops(&old.advisories, &new.advisories);
    [
        (drops(&old.measurements, &new.measurements), Exposure::DroppedMeasurement),
        (old.min_security_version < new.min_security_version, Exposure::RaisedSecurityVersion),
        (is_stricter, Exposure::StricterTcb),
        (drops(&old.platforms, &new.platforms), Exposure::DroppedPlatform),
    ]
    .into_iter()
    .filter_map(|(applies, exposure)| applies.then_some(exposure))
}

fn drops<T: PartialEq>(old: &[T], new: &[T]) -> bool {
    old.iter().any(|item| !new.contains(item))
}
