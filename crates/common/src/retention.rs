//! Writes retention rules into a policy. The trusted core only reads them.

pub use sealstore_authority::retention::{Arrival, Rule, from_wire, judge, newest_first};
use sealstore_proto::v1;

/// The rules as a policy holds them. Of two of a kind, the one that keeps more counts.
pub fn to_wire(rules: &[Rule]) -> v1::Retention {
    let mut wire = v1::Retention::default();
    for &rule in rules {
        let count = match rule {
            Rule::Last(_) => &mut wire.last,
            Rule::Hourly(_) => &mut wire.hourly,
            Rule::Daily(_) => &mut wire.daily,
            Rule::Weekly(_) => &mut wire.weekly,
            Rule::Monthly(_) => &mut wire.monthly,
            Rule::Yearly(_) => &mut wire.yearly,
            Rule::Within(span) => {
                wire.within_seconds = wire.within_seconds.max(span.as_secs());
                continue;
            }
            // `Rule::Latest` always holds, so a policy has no field for it.
            _ => continue,
        };
        *count = rule.count().max(*count);
    }
    wire
}
