//! NBD clients that others wrote.

use std::process::Command;

use serde_json::Value;

use super::Export;
use crate::harness::{Machine, Ran, noise};

fn run(machine: &Machine, words: &[&str]) -> Ran {
    let mut command = Command::new(words[0]);
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    let output = command.args(&words[1..]).env("PATH", path).current_dir(machine.path("")).output();
    let ran = Ran::from(output.unwrap());
    assert_eq!(ran.status, Some(0), "{words:?}: {}{}", ran.text(), ran.stderr);
    ran
}

#[test]
#[cfg_attr(not(nbd_clients), ignore = "needs SEALSTORE_NBD_CLIENTS")]
fn qemu_libnbd_fio_and_e2fsck_agree() {
    let machine = Machine::new();
    let tool = |line: &str| run(&machine, &line.split(' ').collect::<Vec<_>>());
    (0..40).for_each(|n| machine.write(format!("root/{}/{n}", n % 5), noise(n, 7000 * n as usize)));
    tool("mke2fs -q -t ext4 -d root image 32M");
    machine.ok("volume create v --size 32MiB --store s");
    let server = machine.serve("--store s");
    let serve = |place| Export::start(&machine, &format!("v {place} {}", server.as_owner()));

    let export = serve("--socket sock");
    let url = &export.url;
    let info = &tool(&format!("nbdinfo --json {url}")).json()["exports"][0];
    for ability in ["can_flush", "can_fua", "can_trim", "can_zero", "can_df", "can_multi_conn"] {
        assert_eq!(info[ability], true, "{ability}");
    }
    assert!(tool(&format!("nbdinfo --list {url}")).text().contains("export=\"v\""));
    tool(&format!("qemu-img convert -n -W -f raw -O raw image {url}"));
    export.stop();

    let export = serve("--listen 127.0.0.1:0");
    let url = &export.url;
    tool(&format!("qemu-img compare -f raw -F raw image {url}"));
    let map = tool(&format!("nbdinfo --map --json {url}")).json();
    let is_hole = |extent: &&Value| extent["type"] == 3;
    let holes =
        map.as_array().unwrap().iter().filter(is_hole).map(|it| it["length"].as_u64().unwrap());
    assert!((24 << 20..27 << 20).contains(&holes.sum::<u64>()));
    tool(&format!("nbdcopy {url} copy"));
    tool("e2fsck -f -n copy");
    assert!(machine.read("copy") == machine.read("image"));

    let steps = [
        "write -P 7 1001 70001",
        "write -f -P 8 4095 2",
        "write -z 5000 9000",
        "discard 32768 8192",
        "flush",
        "read -P 7 1001 3094",
        "read -P 8 4095 2",
        "read -P 0 5000 9000",
        "read -P 0 32768 8192",
        "read -P 7 40960 30042",
    ];
    let steps = steps.into_iter().flat_map(|step| ["-c", step]);
    run(
        &machine,
        &Vec::from_iter(["qemu-io", "-f", "raw", "-d", "unmap", url].into_iter().chain(steps)),
    );

    let fio = |url: &str, more: &str| {
        tool(&format!(
            "fio --name=v --ioengine=nbd --uri={url} --rw=randwrite --bsrange=512-64k --size=16M \
             --iodepth=16 --fsync=200 --verify=crc32c --verify_fatal=1 --verify_state_save=0 {more}"
        ))
    };
    fio(url, "--do_verify=1");
    export.stop();
    // This time the data comes from the store, and not from the cache.
    let export = serve("--socket sock");
    fio(&export.url, "--verify_only=1");
    tool(&format!("nbdcopy --flush image {}", export.url));
    machine.ok(&format!("volume snapshot v {}", server.as_owner()));
    assert!(machine.ok(&format!("cat v {}", server.as_owner())).stdout == machine.read("image"));
    export.stop();
    server.stop();
}
