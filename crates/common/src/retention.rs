//! Writes retention rules into a policy. The trusted core only reads them.

pub use sealstore_authority::retention::{Arrival, Rule, from_wire, judge, newest_first};
use sealstore_proto::v1;

/// The rules as a policy holds them. Of two of a kind, the one that keeps more counts.
pub fn to_wire(rules: &[Rule]) -> v1::Retention {
    let mut wire = v1::Retention::default();
    for &rule in rules {
        let (field, count) = match rule {
            Rule::Last(count) => (&mut wire.last, count),
            Rule::Hourly(count) => (&mut wire.hourly, count),
            Rule::Daily(count) => (&mut wire.daily, count),
            Rule::Weekly(count) => (&mut wire.weekly, count),
            Rule::Monthly(count) => (&mut wire.monthly, count),
            Rule::Yearly(count) => (&mut wire.yearly, count),
            Rule::Within(span) => {
                wire.within_seconds = wire.within_seconds.max(span.as_secs());
                continue;
            }
            // These are only reasons, so a policy has no count for them.
            Rule::Latest | Rule::Tag | Rule::Pin => continue,
        };
        *field = count.max(*field);
    }
    wire
}
