//! What `status` says of the store's copies.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use sealstore_client::{CopyStatus, Status};
use serde_json::{Value, json};

use crate::{
    options::values::TimeSpan,
    output::{headed_table, json, local_time, shown},
};

fn name(copy: &CopyStatus) -> String {
    let own = if copy.is_rewound { "(this store, rewound)" } else { "(this store)" };
    copy.name.as_ref().map_or(own.into(), |name| shown(Path::new(name)).to_string())
}

/// The age in whole minutes, hours or days.
fn age(copy: &CopyStatus, status: &Status) -> String {
    let seconds = copy.age(status.now).as_secs();
    match [86_400, 3600, 60].into_iter().find(|unit| seconds >= 2 * unit) {
        Some(unit) => TimeSpan(Duration::from_secs(seconds - seconds % unit)).to_string(),
        None => format!("{seconds}s"),
    }
}

/// The problem of the copies that are late, with what to do.
pub(super) fn late(status: &Status) -> String {
    let late = status.copies.iter().filter(|copy| copy.is_late(status.now, status.max_copy_age));
    let describe = |copy: &CopyStatus| match &copy.name {
        _ if copy.updated == SystemTime::UNIX_EPOCH => {
            "a note under copies/ in the store is missing, damaged or may not be read".into()
        }
        Some(_) => format!("the copy {} was last updated {}", name(copy), local_time(copy.updated)),
        None if copy.is_rewound => {
            format!("this store is a copy, rewound to {}", local_time(copy.updated))
        }
        None => format!("this store is a copy, last updated {}", local_time(copy.updated)),
    };
    let advice = match status.copies.iter().any(|copy| copy.is_rewound) {
        true => {
            "take it forward with `sealstore replicate --rewind`, or add --discard-later to that"
        }
        false => "run `sealstore replicate`, or add --retire to that if the copy is given up",
    };
    format!("{}; {advice}", Vec::from_iter(late.map(describe)).join(", and "))
}

pub(super) fn table(status: &Status) -> String {
    if status.copies.is_empty() {
        return match status.stats.store {
            Some(_) => "No copy is known; `sealstore replicate` keeps one.".into(),
            None => String::new(),
        };
    }
    let row = |copy: &CopyStatus| {
        let lock = copy.locked_until.map(local_time).unwrap_or_default();
        [name(copy), local_time(copy.updated), age(copy, status), lock]
    };
    headed_table(["COPY", "LAST GOOD", "AGE", "LOCKED UNTIL"], status.copies.iter().map(row))
}

pub(super) fn json(status: &Status) -> Value {
    let object = |copy: &CopyStatus| {
        json!({
            "name": copy.name,
            "updated": json::time(copy.updated),
            "age_seconds": copy.age(status.now).as_secs(),
            "late": copy.is_late(status.now, status.max_copy_age),
            "log_entry": copy.log_entry,
            "rewound": copy.is_rewound,
            "locked_until": copy.locked_until.map(json::time),
        })
    };
    status.copies.iter().map(object).collect()
}
