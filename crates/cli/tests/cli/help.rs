//! The help of each command.

use crate::harness::Machine;

#[test]
fn every_way_to_ask_gives_the_same_short_page() {
    let machine = Machine::new();
    let page = machine.ok("restore --help");
    assert!(page.text().contains("--include") && page.text().contains("--store"));
    assert!(!page.text().contains("--similarity") && !page.text().contains("--cache-size"));
    for line in ["restore -h", "help restore", "--store s restore --help"] {
        assert_eq!(machine.ok(line).text(), page.text());
    }
    assert_eq!(machine.ok("tenant help add").text(), machine.ok("tenant add --help").text());
    assert_eq!(machine.run("").exited(2).stderr, machine.ok("--help").text());
    machine.run("help restor").failed(2, "no command 'restor'");
}

#[test]
fn the_rarer_options_have_pages_of_their_own() {
    let machine = Machine::new();
    assert!(machine.ok("help options").text().contains("--passphrase-file <FILE>"));
    assert!(machine.ok("help settings").text().contains("--similarity <METHOD>"));
}

#[test]
fn restics_words_are_answered_with_ours() {
    let machine = Machine::new();
    machine.run("restore web --target out").failed(2, "the target comes second");
    machine.run("forget --keep-last 1 --prune").failed(2, "run `sealstore gc`");
    machine.run("dump web /etc/hosts").failed(2, "use `sealstore cat`");
    machine.run("-r store snapshots").failed(2, "use --store DIR");
}
