//! Backups go where they are meant to: not into a bare mount point, nor a folder called `host:`.

use crate::harness::{Machine, run};

#[test]
fn the_addresses_of_other_tools_make_no_folder() {
    let machine = Machine::with_store();
    machine.write("file", "data");
    machine.write("config.toml", "");
    let entries = || machine.path("").read_dir().unwrap().count();
    let before = entries();
    let advice = "s3://BUCKET/PREFIX";
    for place in ["sftp:u@host:/backups", "u@host:path", "b2:bucket", "file:///x", r"\\nas\x"] {
        machine.run(&format!("replicate --store s {place}")).failed(2, "./");
        machine.run(&format!("init --store {place}")).failed(2, advice);
        run(machine.command("backup file").env("SEALSTORE_STORE", place), b"").failed(2, advice);
        machine.write("config.toml", format!("store = '{place}'"));
        machine.run("backup file --config config.toml").failed(2, advice);
    }
    machine.run("backup file --store=~/backups").failed(2, "~");
    assert_eq!(entries(), before);

    machine.ok("replicate --store s ./u@host:path");
    machine.write("a:b/config.toml", "store = '~/backups'");
    machine.ok("backup file --config a:b/config.toml");
    machine.write("a:b/config.toml", "store = 'backups'");
    machine.ok("backup file --config a:b/config.toml");
    assert!(["u@host:path", "user/backups", "a:b/backups"].iter().all(|it| machine.has(it)));
}
