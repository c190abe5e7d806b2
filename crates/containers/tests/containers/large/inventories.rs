//! What an inventory of a large store finds, and what it costs.

use super::*;

#[test]
fn an_inventory_covers_a_share_and_still_finds_what_is_missing() {
    let mut site = Site::with(24_000);
    tidy(&site.open());
    let look = |site: &Site| site.open().look_for_damage().unwrap();
    assert_eq!(look(&site), Wanted::Nothing);
    site.age();
    assert_eq!(look(&site), Wanted::Nothing);
    let new = site.add(&site.open(), 2);
    site.retire(&site.open(), new[0]);
    let names = site.disk.during(|| assert_eq!(look(&site), Wanted::Nothing));
    assert!(names < site.ids.len() / 3, "{names}");

    let is_noted = |id| site.is_noted(id);
    for deleted in [site.ids[100], new[1]] {
        fs::remove_file(site.path(deleted, 3)).unwrap();
        assert!(look(&site) == Wanted::Repair && is_noted(deleted));
    }
    // No folder's time shows these, so they have to wait for their turn.
    let lost = [site.ids[0], site.ids[12_000], *site.ids.last().unwrap()];
    lost.iter().for_each(|&id| fs::remove_file(site.path(id, 3)).unwrap());
    site.age();
    (0..7).for_each(|_| _ = look(&site));
    assert!(lost.into_iter().all(is_noted) && !is_noted(new[0]));

    // More folders have changed than one inventory lists. It takes those that are missing, and the
    // next two take the rest, well before a round would.
    let [gone, deleted] =
        [200, 300].map(|first| Vec::from_iter(site.ids[first..].iter().copied().step_by(4000)));
    deleted.iter().for_each(|&id| fs::remove_file(site.path(id, 3)).unwrap());
    gone.iter().for_each(|&id| fs::remove_dir_all(site.path(id, 3).parent().unwrap()).unwrap());
    for folder in fs::read_dir(site.dir.path().join("containers")).unwrap() {
        let folder = fs::File::open(folder.unwrap().path()).unwrap();
        folder.set_modified(std::time::SystemTime::now()).unwrap();
    }
    look(&site);
    assert!(gone.into_iter().all(is_noted));
    site.age();
    (0..2).for_each(|_| _ = look(&site));
    assert!(deleted.into_iter().all(is_noted));

    // A list that is damaged is made anew, and is not taken for damage to the log.
    for (path, mut bytes) in read_files(&site.dir.path().join("index/roster")) {
        if path.extension().is_some() {
            bytes.iter_mut().step_by(1000).for_each(|byte| *byte ^= 1);
            fs::write(site.dir.path().join("index/roster").join(path), bytes).unwrap();
        }
    }
    fs::remove_file(site.path(site.ids[7], 3)).unwrap();
    assert!(look(&site) == Wanted::Repair && is_noted(site.ids[7]));
}

#[test]
fn an_inventory_before_a_deletion_reads_the_headers_that_are_new_and_few_others() {
    let mut site = Site::with(3000);
    site.options.large_above = 8000;
    let [first, second] = [(); 2].map(|()| site.disk.during(|| before_deleting(&site.open())));
    assert!(second + site.ids.len() <= first, "{first}, {second}");
    let new = site.add(&site.open(), 10);
    new.iter().for_each(|&id| site.cut_short(id));
    before_deleting(&site.open());
    assert!(new.into_iter().all(|id| site.is_noted(id)));
}

#[test]
fn a_length_that_is_known_hides_no_file_that_is_cut_short_or_overwritten() {
    let site = Site::with(90);
    before_deleting(&site.open());
    let (short, zeroed) = site.ids.split_at(45);
    short.iter().for_each(|&id| site.cut_short(id));
    before_deleting(&site.open());
    assert!(short.iter().all(|&id| site.is_noted(id)));
    for path in zeroed.iter().map(|&id| site.path(id, 1)) {
        fs::write(&path, vec![0; fs::read(&path).unwrap().len()]).unwrap();
    }
    site.open().look_for_damage().unwrap();
    assert!(zeroed.iter().all(|&id| site.is_noted(id)));
}

#[test]
fn an_inventory_of_a_long_log_finds_a_lost_entry() {
    let site = Site::with(1);
    let store = site.open();
    let entry = StoredEntry::default().encode_to_vec();
    (2..13_000).for_each(|id| put(store.objects(), name(ObjectKind::LogEntry, id), &entry));
    assert_eq!(store.look_for_damage().unwrap(), Wanted::Nothing);
    store.objects().remove_files(name(ObjectKind::LogEntry, 5000)).unwrap();
    drop(store);
    assert_eq!(site.open().look_for_damage().unwrap(), Wanted::LogRepair);
}
