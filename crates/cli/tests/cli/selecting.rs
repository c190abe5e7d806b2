//! How a word picks a snapshot.

use crate::harness::{Machine, both_ways};

/// Each command that takes a snapshot, with `@` in its place.
const COMMANDS: [&str; 9] = [
    "cat @",
    "restore @ out",
    "export @",
    "ls @",
    "diff @ first",
    "diff first @",
    "find x --snapshot @",
    "volume create v --from @",
    "forget @",
];

fn back_up(machine: &Machine, at: &str, name: &str, content: &str) -> String {
    let made = machine.feed(&format!("backup --json --name {name} - {at}"), content.as_bytes());
    made.json()["id"].as_str().unwrap().into()
}

fn assert_all_refuse(machine: &Machine, at: &str, word: &str, advice: &str) {
    for command in COMMANDS {
        machine.run(&format!("{} {at}", command.replace('@', word))).failed(1, advice);
    }
}

#[test]
fn an_id_needs_eight_digits() {
    both_ways(|machine, at| {
        let id = back_up(machine, at, "first", "first");
        for digits in [2, 7] {
            assert_all_refuse(machine, at, &id[..digits], "an id needs at least 8 digits");
        }
        assert_eq!(machine.ok(&format!("cat {} {at}", id[..8].to_uppercase())).text(), "first");
        // A short name is never taken for an id.
        back_up(machine, at, &id[..2], "second");
        assert_eq!(machine.ok(&format!("cat {} {at}", &id[..2])).text(), "second");

        machine.ok(&format!("forget {} {at}", &id[..8]));
        machine.run(&format!("unforget {} {at}", &id[..7])).failed(1, "8 digits");
        machine.ok(&format!("unforget {} {at}", &id[..8]));
    });
}

#[test]
fn a_word_that_is_a_name_and_an_id_is_refused() {
    both_ways(|machine, at| {
        let id = back_up(machine, at, "first", "first");
        let shadows = [&id[..], &id[..12]].map(|word| back_up(machine, at, word, "shadow"));
        for word in [&id[..], &id[..12]] {
            assert_all_refuse(machine, at, word, "ambiguous");
        }
        for (word, content) in [(&id[..13], "first"), ("first", "first"), (&shadows[0], "shadow")] {
            assert_eq!(machine.ok(&format!("cat {word} {at}")).text(), content);
        }
        machine.ok(&format!("forget first {} {at}", shadows[0]));
        machine.run(&format!("unforget {id} {at}")).failed(1, "ambiguous");
    });
}
