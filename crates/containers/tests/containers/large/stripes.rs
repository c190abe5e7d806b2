//! How the stripes of a large store follow its changes.

use super::*;

#[test]
fn what_a_copy_adds_to_a_store_joins_its_stripes() {
    let mut site = Site::with(300);
    site.options.striped_above = 0;
    (0..2).for_each(|_| tidy(&site.open()));
    let (source, environment) =
        (Site::with(301), Arc::new(RealEnvironment) as Arc<dyn Environment>);
    let id = *source.ids.iter().find(|id| !site.ids.contains(id)).unwrap();
    let copy =
        LockedStorage::open(&Location::Folder(site.dir.path().into()), &environment).unwrap();
    let bytes = fs::read(source.path(id, 1)).unwrap();
    copy.storage().create(ObjectName::container(id), &[&bytes]).unwrap();
    drop(copy);

    let store = site.open();
    tidy(&store);
    fs::remove_file(site.path(id, 3)).unwrap();
    let found = store.objects().inspect(ObjectName::container(id), true).unwrap();
    assert_eq!(found.health, Health::Mended);
}

#[test]
fn stripes_follow_a_days_changes_at_the_same_cost_in_a_larger_store() {
    for striping in [None, Some(Striping::On { containers: 8, parity: 2 })] {
        let costs = [1200, 4800].map(|count| {
            let mut site = Site::with(count);
            (site.options.striped_above, site.options.striping) = (0, striping);
            // Stripes are made after containers are fanned out, and have their turn the next time.
            (0..2).for_each(|_| tidy(&site.open()));
            let (new, old) = (site.add(&site.open(), 3), site.ids[500]);
            let members = site.ids.clone();
            let cost = site.disk.clone().during(|| {
                let store = site.open();
                site.retire(&store, old);
                tidy(&store);
            });
            assert!(!site.path(old, 3).exists());

            let store = site.open();
            let stripes = read_files(&site.dir.path().join("stripes"));
            let count = |id: ObjectId| {
                let tails = stripes.values().map(|file| &file[file.len().saturating_sub(600)..]);
                tails.filter(|tail| tail.windows(16).any(|it| it == id.0.to_be_bytes())).count()
            };
            assert_eq!(count(old), 0);
            // A scan finds nothing that was left out.
            store.inspect_caches(true).unwrap();
            assert!(read_files(&site.dir.path().join("stripes")) == stripes);
            for id in new.into_iter().chain([members[0]]) {
                fs::remove_file(site.path(id, 3)).unwrap();
                let found = store.objects().inspect(ObjectName::container(id), true).unwrap();
                assert_eq!(found.health, Health::Mended);
            }
            cost
        });
        assert!(costs[1] < costs[0] + 300, "{costs:?}");
    }
}

#[test]
fn upkeep_of_a_store_that_is_not_large_scans_the_stripes_only_if_one_is_lost() {
    let mut site = Site::with(640);
    (site.options.large_above, site.options.striped_above) = (1000, 0);
    tidy(&site.open());
    let quiet = site.disk.during(|| tidy(&site.open()));

    let stripes = site.dir.path().join("stripes");
    let sound = read_files(&stripes);
    fs::remove_file(stripes.join(sound.keys().next().unwrap())).unwrap();
    let scanning = site.disk.during(|| tidy(&site.open()));
    assert_eq!(read_files(&stripes).len(), sound.len());
    assert!(quiet + 2 * site.ids.len() < scanning, "{quiet}, {scanning}");
}
