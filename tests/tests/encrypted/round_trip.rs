//! What goes in comes out, for those who may read it and for nobody else.

use std::fs;

use sealstore_client::{Client, Error, Grant, Identity, Owner, OwnerKey, Right, Scheme};
use sealstore_proto::{
    internal::Rpc,
    v1::{self, ErrorCode, reply, request::Kind},
};
use sealstore_tests::{
    Running, Site,
    data::{MIB, edited, random, text},
    restored,
};

use super::{
    change,
    raw::{Raw, key_of},
    unique_bytes,
};

#[tokio::test]
async fn chunks_of_any_length_copies_and_holes_come_back_in_any_range() {
    let site = Site::client_encrypted();
    let running = site.start().await;
    let client = running.tenant("web").await;
    for compresses in [false, true] {
        change(&running, |it| it.compresses = compresses).await;
        let mut data = [text(1, 5 * MIB), vec![0; MIB], random(1, MIB), vec![7; 200_000]].concat();
        let (before, first) =
            (unique_bytes(&running).await, client.backup("first", &data[..]).await.unwrap());
        assert_eq!(unique_bytes(&running).await - before < 4 * MIB, compresses);

        let (mut upload, source) = (client.upload().await.unwrap(), data.clone());
        upload.copy(first.id, 0..first.size).await.unwrap();
        for (round, length) in
            [1, 4096, 65_519, 65_520, 65_536].into_iter().chain([9; 1500]).enumerate()
        {
            let (chunk, from) = (random(round as u64, length), round * 4800);
            upload.chunk(&chunk).await.unwrap();
            upload.copy(first.id, from as u64..from as u64 + 333).await.unwrap();
            upload.zeros(round as u64 % 3).await.unwrap();
            data.extend([&chunk[..], &source[from..from + 333], &[0; 2][..round % 3]].concat());
        }
        let second = upload.commit("second").await.unwrap();
        // A part of a part of a chunk.
        let (mut upload, from) = (client.upload().await.unwrap(), source.len() + 100);
        upload.copy(second.id, from as u64..second.size).await.unwrap();
        upload.commit("third").await.unwrap();

        client.forget(&[first.id]).await.unwrap();
        let owner = running.owner().await.client().await.unwrap();
        owner.gc().now(true).await.unwrap();
        owner.optimize().await.unwrap();
        assert!(owner.check().await.unwrap().is_clean());
        assert!(restored(&client, "second").await.unwrap() == data);
        assert!(restored(&client, "third").await.unwrap() == data[from..]);
        for range in [0..1, 70_001..5 * MIB + 3, 5 * MIB + 70_000..5 * MIB + 70_009] {
            let mut part = Vec::new();
            client
                .restore("second", &mut part)
                .range(range.start as u64..range.end as u64)
                .await
                .unwrap();
            assert!(part == data[range]);
        }
    }
    running.stop().await;
}

#[tokio::test]
async fn tenants_share_chunks_across_restarts_and_rotations_and_the_core_has_only_ciphertext() {
    let (site, data) = (Site::client_encrypted(), text(2, MIB));
    let running = site.start().await;
    let web = running.enrol("web").await;
    let snapshot = running.connect(&web).await.backup("data", &data[..]).await.unwrap();
    running.owner().await.rotate_key().await.unwrap();
    running.stop().await;

    let running = site.start().await;
    let (db, changed) = (running.tenant("db").await, edited(1, &data, MIB / 2));
    db.backup("data", &changed[..]).await.unwrap();
    assert!(restored(&db, "data").await.unwrap() == changed);
    assert!(unique_bytes(&running).await < MIB * 5 / 4);
    // Text would have shrunk to a third.
    assert!(site.bytes_in("store/containers") > MIB);

    let mut raw = Raw::start(&running.daemon, &key_of(&web), Rpc::Download).await;
    raw.call(Kind::Select(v1::Select { snapshot: snapshot.name, ..Default::default() }))
        .await
        .unwrap();
    let read = v1::Read { ranges: vec![v1::Range { offset: 0, length: 100 }], min_version: 0 };
    let Ok(reply::Kind::Sealed(sealed)) = raw.call(Kind::Read(read)).await else { panic!() };
    let ciphertext = &sealed.parts[0].ciphertext;
    assert!(ciphertext.len() > 8000 && ciphertext.windows(8).all(|it| it != &data[50..58]));
    drop(raw);
    running.stop().await;
}

#[tokio::test]
async fn only_readers_and_owners_have_the_key_to_read() {
    let (site, data) = (Site::client_encrypted(), random(3, 100_000));
    let running = site.start().await;
    let owner = running.owner().await;
    let writer = owner.add_tenant("web", &[Right::Write]).await.unwrap();
    writer.save(site.path("writer")).unwrap();
    let file = fs::read_to_string(site.path("writer")).unwrap();
    assert!(!file.contains("READ KEY"));
    let client = running.connect(&Identity::from_text(&file).unwrap()).await;
    client.backup("data", &data[..]).await.unwrap();
    assert!(matches!(restored(&client, "data").await, Err(Error::MissingRight)));

    // Not even a daemon that lets it download makes it a reader.
    let reader = owner.new_identities(&[(Some("web"), &[Right::Read])]).await.unwrap().remove(0);
    for (identity, rights) in [(&writer, &Right::TENANT[..]), (&reader, &[Right::Read])] {
        let grant = Grant::new(identity.public_key(), Some("web"), rights, "");
        owner.edit_policy(|policy| policy.grant(&grant)).await.unwrap();
    }
    assert!(matches!(restored(&client, "data").await, Err(Error::NoReadKey)));
    reader.save(site.path("reader")).unwrap();
    let reader = running.connect(&Identity::load(site.path("reader")).unwrap()).await;
    assert!(restored(&reader, "data").await.unwrap() == data);

    // What it wrote for another tenant, nobody could read.
    let moved = Grant::new(writer.public_key(), Some("db"), &[Right::Write], "");
    owner
        .edit_policy(|policy| policy.add_tenant("db").and_then(|()| policy.grant(&moved)))
        .await
        .unwrap();
    assert!(matches!(client.backup("data", &data[..]).await, Err(Error::MissingRight)));
    let (head, key) = file.split_once("encrypt-to = ").unwrap();
    let mistyped =
        format!("{head}encrypt-to = {}{}", if key.starts_with('0') { 1 } else { 0 }, &key[1..]);
    assert!(Identity::from_text(&mistyped).unwrap_err().to_string().contains("damaged"));

    let successor = OwnerKey::generate().unwrap();
    owner.replace_key(&successor).await.unwrap();
    let owner =
        Owner::connect(&running.url, successor, Running::options().tenant("web")).await.unwrap();
    owner.verify_key().await.unwrap();
    let client: Client = owner.client().await.unwrap();
    assert!(restored(&client, "data").await.unwrap() == data);
    running.stop().await;
}

#[tokio::test]
async fn each_mode_refuses_what_belongs_to_the_other_and_locks_must_fit() {
    let locks = |lengths: &[u32], envelope, keys| v1::Locks {
        envelope: vec![1; envelope].into(),
        lengths: lengths.into(),
        keys: vec![2; keys].into(),
    };
    let good = locks(&[83], 80, 50);
    let cases = [
        (false, Some(good.clone()), false),
        (true, None, false),
        (true, Some(locks(&[82], 80, 50)), false),
        (true, Some(locks(&[65_537], 80, 50)), false),
        (true, Some(locks(&[83], 79, 50)), false),
        (true, Some(locks(&[83], 80, 51)), false),
        (true, Some(locks(&[83, 83], 80, 100)), false),
        (true, Some(good), true),
    ];
    for (site, is_encrypted) in [(Site::default(), false), (Site::client_encrypted(), true)] {
        let running = site.start().await;
        let identity = running.enrol("web").await;
        for (_, locks, is_good) in cases.iter().filter(|case| case.0 == is_encrypted).cloned() {
            let mut raw = Raw::start(&running.daemon, &key_of(&identity), Rpc::Upload).await;
            raw.send(Kind::Chunks(v1::Chunks {
                content: vec![3; 100].into(),
                lengths: vec![100],
                lz4: false,
                locks,
            }));
            let made = raw
                .call(Kind::Commit(v1::Commit { name: "junk".into(), ..Default::default() }))
                .await;
            assert_eq!(made.err(), (!is_good).then_some(ErrorCode::BadRequest));
        }
        let owner = running.owner().await;
        let epochs = Scheme::Epoch { chunks: Some(9), time: None }.into();
        assert_eq!(
            owner.edit_policy(|policy| policy.set_privacy(epochs)).await.is_err(),
            is_encrypted
        );
        assert_eq!(
            matches!(owner.renew_keys().await, Err(Error::NotClientEncrypted)),
            !is_encrypted
        );
        if is_encrypted {
            let junk = restored(&running.connect(&identity).await, "junk").await;
            assert!(matches!(junk, Err(Error::Forged(_))));
        }
        running.stop().await;
    }
}
