//! What an incomplete snapshot tells those who read it.

use std::io::Cursor;

use sealstore_agent::{Archive, Extract, Patterns, Problem, ProblemKind, Source, TreePath};
use sealstore_client::Description;

use crate::support::*;

fn names(problems: &[Problem]) -> String {
    let name = |it: &Problem| it.path.file_name().unwrap().to_str().unwrap().to_owned();
    problems.iter().map(name).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn only_a_part_that_lacks_something_is_said_to() {
    let bench = Bench::new().await;
    let [_, secret, _] = ["whole/a.txt", "some/secret", "some/b.txt"].map(|it| bench.write(it, it));
    chmod(&secret, 0);
    obey_permissions();
    let sources = ["whole", "some", "gone"].map(|name| bench.source.join(name));
    let saved = bench.backup().run(&bench.client, Source::paths(sources)).await.unwrap();
    let mut archive = bench.open(&saved).await;
    for (path, lacks) in [
        ("", "gone secret"),
        ("whole", ""),
        ("some", "secret"),
        ("some/b.txt", ""),
        ("gone/deep", "gone"),
    ] {
        assert_eq!(names(&archive.unsaved_at(bench.source.join(path)).await.unwrap()), lacks);
    }
    for (patterns, lacks) in [
        ("TOP/whole", ""),
        ("TOP/whole TOP/some/*.txt", ""),
        ("TOP/some", "secret"),
        ("TOP/some !secret", ""),
        ("*.txt", "gone"),
        ("some", "gone secret"),
        ("TOP/whole TOP/gone/x", "gone"),
    ] {
        let top = format!("/{}", TreePath::new(&bench.source));
        let include = Patterns::new(patterns.replace("TOP", &top).split(' ')).unwrap();
        let extract = Extract::new().include(include);
        let restored = bench.restore(&saved, &extract).await.1;
        let exported = archive.export_tar(std::io::sink(), &extract).await.unwrap();
        for report in [restored, exported] {
            assert_eq!(names(&report.problems), lacks, "{patterns}");
            assert_eq!(report.is_complete(), lacks.is_empty());
        }
    }
}

#[tokio::test]
async fn a_snapshot_that_does_not_list_all_that_it_lacks_may_lack_anything() {
    let bench = Bench::new().await;
    let file = bench.write("f", "f");
    let missing = (0..1001).map(|index| bench.path(&index.to_string()));
    let source = Source::paths(missing.chain([file.clone()]));
    let tree = bench.backup().run(&bench.client, source).await.unwrap().snapshot;
    let description = Description::new("raw").incomplete(true);
    let stream = bench.client.backup(description, Cursor::new(b"some bytes of a stream")).await;
    for id in [tree.id, stream.unwrap().id] {
        let mut archive = Archive::open(&bench.client, id).await.unwrap();
        let unsaved = archive.unsaved_at(&file).await.unwrap();
        assert!(matches!(&unsaved[..], [only] if only.kind == ProblemKind::Unsaved), "{unsaved:?}");
    }
}

#[tokio::test]
async fn a_skipped_member_of_a_tar_archive_is_remembered() {
    let bench = Bench::new().await;
    let mut tar = tar::Builder::new(Vec::new());
    for name in ["file", "file/under"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(1);
        header.set_mode(0o644);
        tar.append_data(&mut header, name, &b"x"[..]).unwrap();
    }
    let source = Source::tar(Cursor::new(tar.into_inner().unwrap()));
    let saved = bench.backup().run(&bench.client, source).await.unwrap();
    assert!(saved.snapshot.incomplete);
    assert_eq!(names(&bench.restore(&saved, &Extract::new()).await.1.problems), "under");
}
