//! Runs that fail half way, versions that rot, and objects that get to a name before the real one.

use super::*;

fn log_keys(number: u64) -> [String; 2] {
    let mut digits = format!("{:032x}", !u128::from(number));
    digits.insert(30, '/');
    ["log", "spares/log"].map(|folder| format!("copy/{folder}/{digits}"))
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_run_goes_on_after_one_that_failed_at_the_key_header() {
    let scene = Scene::new();
    scene.back_up(1);
    let (machine, line) = scene.failing(|head| {
        head.starts_with("PUT /locked/copy/keys/headers/").then_some((403, "AccessDenied"))
    });
    machine.run(&format!("{line} --lock 1d")).exited(1);
    scene.replicate("--lock 1d");
    scene.assert_restores(1);
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn junk_under_the_next_entrys_name_leaves_no_gap() {
    let scene = Scene::new();
    scene.back_up(1);
    scene.replicate("--lock 1d");
    for key in log_keys(scene.points()[0].head + 1) {
        (0..20).for_each(|_| scene.put(&key, b"junk"));
    }
    (2..4).for_each(|seed| scene.back_up(seed));
    scene.replicate("--verify-every 0d");
    scene.assert_restores(3);
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn an_upload_in_parts_is_never_the_object() {
    let scene = Scene::new();
    scene.back_up(1);
    scene.replicate("--lock 1d");
    let genuine = scene.points()[0];
    let forged = scene.forge_entry_after(genuine).committed_as(2, SystemTime::now());
    RestorePoints(&scene.forge()).commit(&forged).unwrap();
    let file = scene.forge().read(ObjectName::numbered(ObjectKind::Replica, 2), 0, 1 << 20);
    let key = format!("/locked/copy/replica/{:032x}", !2u128);
    let begun = scene.server.request("POST", &format!("{key}?uploads="), &[], b"").1;
    let upload = between(str::from_utf8(&begun).unwrap(), "UploadId")[0].to_owned();
    let part = format!("{key}?partNumber=1&uploadId={upload}");
    assert_eq!(scene.server.request("PUT", &part, &[], &file.unwrap()).0, 200);
    let upload = format!("{key}?uploadId={upload}");
    let parts = String::from_utf8(scene.server.request("GET", &upload, &[], b"").1).unwrap();
    let part = format!("<PartNumber>1</PartNumber><ETag>{}</ETag>", between(&parts, "ETag")[0]);
    let end = format!("<CompleteMultipartUpload><Part>{part}</Part></CompleteMultipartUpload>");
    assert_eq!(scene.server.request("POST", &upload, &[], end.as_bytes()).0, 200);
    assert_eq!(scene.points(), [genuine]);
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_planted_container_gives_way_to_the_real_one() {
    let scene = Scene::new();
    scene.back_up(1);
    scene.replicate("--lock 1d");
    let source = LocalStorage::read_only(&scene.source.path("s"));
    let old = source.list(ObjectKind::Container, None, 100).unwrap();
    scene.back_up(2);
    let all = source.list(ObjectKind::Container, None, 100).unwrap();
    let objects = Objects::new(source, &Default::default());
    for name in all.into_iter().filter(|id| !old.contains(id)).map(ObjectName::container) {
        // Its size is the real one's.
        let real = objects.read(name, Span::Whole).unwrap();
        scene.put_forged(name, real.key_generation, [7; 32], &real.payload);
    }
    scene.replicate("--verify-every 0d");
    scene.assert_restores(2);
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn versions_that_are_lost_stop_no_renewal_and_are_mended_for_good() {
    let scene = Scene::new();
    (1..3).for_each(|seed| scene.back_up(seed));
    scene.replicate("--lock 10h");
    let mut lost = Vec::from_iter(log_keys(1).iter().flat_map(|key| scene.versions_in(key)));
    lost.push(scene.versions_in("/containers/").remove(0));
    assert_eq!(lost.len(), 3);
    let (machine, line) = scene.failing(move |head| {
        let reads = head.starts_with("GET") && !head.contains("retention");
        (reads && lost.iter().any(|(_, id)| head.contains(id))).then_some((404, "NoSuchKey"))
    });
    let copied = || machine.json(&format!("{line} --lock 20h --verify"))["copied_objects"].clone();
    assert_eq!(copied(), 2);
    assert!(scene.is_locked_for(20, &["/containers/"]));
    assert_eq!(copied(), 0);
}
