//! Repositories that have lost something.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::harness::noise;

fn files_in(machine: &Machine, folder: &str) -> Vec<PathBuf> {
    paths_under(&machine.path(folder)).into_iter().filter(|path| path.is_file()).collect()
}

/// Gives a file of the repository new content, or with `None` deletes it.
fn replace(path: &Path, content: Option<&[u8]>) {
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).ok();
    content.map_or_else(|| fs::remove_file(path), |content| fs::write(path, content)).unwrap();
}

fn flipped(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at] ^= 1;
    bytes
}

/// The files that a backup has added to the repository.
struct Added {
    content: PathBuf,
    trees: PathBuf,
    index: PathBuf,
    snapshot: PathBuf,
}

/// Makes a snapshot of `t/old`, and one that has `t/new` too. Returns what the first has added.
fn with_two_generations() -> (Machine, Added) {
    let machine = with_repository("");
    machine.write("t/old/long", noise(1, 100_000));
    machine.write("t/old/small", "old");
    back_up(&machine, "t");
    let mut packs = files_in(&machine, "repo/data");
    packs.sort_by_key(|pack| pack.metadata().unwrap().len());
    let [trees, content] = packs.try_into().unwrap();
    let [index, snapshot] =
        ["index", "snapshots"].map(|it| files_in(&machine, &format!("repo/{it}")).remove(0));
    machine.write("t/new", noise(2, 5000));
    back_up(&machine, "t");
    (machine, Added { content, trees, index, snapshot })
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn what_is_lost_is_named_and_the_rest_is_imported() {
    let (machine, added) = with_two_generations();
    let [content, trees, index] =
        [&added.content, &added.trees, &added.index].map(|it| fs::read(it).unwrap());
    let cases = [
        (&added.content, None, "skipped t/old/small: the repository's file data/"),
        (&added.content, Some(content[..50_000].to_vec()), "is cut short"),
        (
            &added.content,
            Some(flipped(&content, 50_000)),
            "skipped t/old/long: the repository's file",
        ),
        (&added.trees, Some(noise(3, trees.len())), "skipped t/old: its list of files is lost"),
        (&added.trees, None, "skipped t/old: its list of files is lost"),
        (&added.index, Some(flipped(&index, 30)), "run `restic repair index`"),
    ];
    for (number, (path, damaged, named)) in cases.into_iter().enumerate() {
        let whole = fs::read(path).unwrap();
        replace(path, damaged.as_deref());
        let ran = machine.run(&format!("import restic repo --json --store s{number}")).exited(3);
        assert!(ran.stderr.contains(named), "{number}: {}", ran.stderr);
        let newest = &ran.json()["snapshots"][1]["snapshot"];
        assert_eq!(newest["state"], "incomplete");

        let id = newest["id"].as_str().unwrap();
        machine.run(&format!("restore {id} out{number} --store s{number}")).exited(3);
        assert!(
            machine.has(&format!("out{number}/t/new"))
                && !machine.has(&format!("out{number}/t/old/long"))
        );
        for file in files_in(&machine, &format!("out{number}")) {
            let name = file.strip_prefix(machine.path(format!("out{number}"))).unwrap();
            assert_eq!(fs::read(&file).unwrap(), machine.read(name));
        }
        replace(path, Some(&whole));
    }
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn an_incomplete_import_is_made_again_only_once_it_can_be_whole() {
    let (machine, added) = with_two_generations();
    let whole = fs::read(&added.content).unwrap();
    replace(&added.content, None);
    for _ in 0..2 {
        let result = machine.run(&format!("{IMPORT} --json")).exited(3).json();
        assert_eq!(statuses(&result), ["incomplete"; 2]);
        assert_eq!(machine.column("snapshots --store s", "state"), ["incomplete"; 2]);
    }
    replace(&added.content, Some(&whole));
    let result = machine.json(IMPORT);
    assert_eq!(statuses(&result), ["imported"; 2]);
    assert_restores_alike(&machine, &result["snapshots"][1], "--store s");
    assert_eq!(statuses(&machine.json(IMPORT)), ["skipped"; 2]);
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn damaged_snapshots_and_keys_are_named() {
    let (machine, added) = with_two_generations();
    replace(&added.snapshot, Some(b""));
    machine.write(format!("repo/keys/{}", "0".repeat(64)), "{");
    machine.write("repo/snapshots/123-tmp-456", "left by a crash");
    let ran = machine.run(&format!("{IMPORT} --json")).exited(3);
    let name = added.snapshot.file_name().unwrap().display();
    assert!(ran.stderr.contains(&format!("snapshots/{name} is damaged")), "{}", ran.stderr);
    assert_eq!(ran.json()["damaged_files"].as_array().unwrap().len(), 2);
    assert_eq!(statuses(&ran.json()), ["imported"]);

    replace(&machine.path("repo/config"), Some(&noise(3, 150)));
    machine.run(IMPORT).failed(1, "config is damaged");
    files_in(&machine, "repo/keys").iter().for_each(|key| replace(key, Some(b"")));
    machine.run(IMPORT).failed(1, "no intact file in its folder keys");
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn a_pack_in_the_place_of_another_gives_no_wrong_file() {
    let machine = with_repository("--repository-version 1");
    for seed in [1, 2] {
        machine.write("t/file", noise(seed, 100_000));
        back_up(&machine, "t");
    }
    let mut packs = files_in(&machine, "repo/data");
    packs.retain(|pack| pack.metadata().unwrap().len() > 100_000);
    // The two are laid out alike and have the same key, so only a blob's hash can tell them apart.
    replace(&packs[0], Some(&fs::read(&packs[1]).unwrap()));
    let result = machine.run(&format!("{IMPORT} --json")).exited(3).json();
    assert_eq!([&result["imported"], &result["incomplete"]], [1, 1]);
}
