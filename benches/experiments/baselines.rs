//! The comparison of "ShieldReduce: Fine-Grained Shielded Data Reduction", as settings of one engine.

use std::{fs, path::Path};

use sealstore_server::{Deltas, Settings};

use crate::{
    megabytes_a_second,
    store::{Store, timed},
};

struct Variant {
    title: String,
    settings: Settings,
    /// The target of the optimizing that follows each backup, if any does.
    alpha: Option<f64>,
}

fn variants() -> Vec<Variant> {
    let variant = |title: &str, alpha, change: &dyn Fn(&mut Settings)| {
        let mut settings = Settings::default();
        change(&mut settings);
        Variant { title: title.into(), settings, alpha }
    };
    let mut all = vec![
        variant("no deltas", None, &|it| it.delta_depth = 0),
        variant("forward only", None, &|it| it.deltas = Deltas::Forward),
        variant("selective", None, &|it| it.deltas = Deltas::Selective),
        variant("adaptive, α = 0", Some(0.0), &|_| {}),
    ];
    for (t, alpha) in [(0.0, 0.0), (0.03, 0.0), (0.1, 0.0), (0.03, 0.9), (0.03, 1.0)] {
        let threshold =
            |it: &mut Settings| (it.deltas, it.locality_threshold) = (Deltas::Threshold, t);
        all.push(variant(&format!("t = {t}, α = {alpha}"), Some(alpha), &threshold));
    }
    all
}

pub(crate) async fn run(series: impl Iterator<Item = &Path>) {
    println!(
        "| series | settings | ratio | upload, MB/s | ECalls | OCalls | optimize, s | ECalls | OCalls |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|");
    for folder in series {
        let mut files: Vec<_> =
            fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
        files.sort();
        let backups: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
        for variant in variants() {
            let (name, title) = (folder.file_name().unwrap().display(), &variant.title);
            println!("| {name} | {title} | {} |", measure(&variant, &backups).await);
        }
    }
}

async fn measure(variant: &Variant, backups: &[Vec<u8>]) -> String {
    let store = Store::new();
    let open = store.open(variant.settings.clone()).await;
    let (mut uploading, mut optimizing, mut last) =
        ((0.0, 0, 0), (0.0, 0, 0), open.counters().await);
    let mut count = async |sums: &mut (f64, u64, u64), seconds: f64| {
        let now = open.counters().await;
        *sums = (
            sums.0 + seconds,
            sums.1 + now.ecalls - last.ecalls,
            sums.2 + now.ocalls - last.ocalls,
        );
        last = now;
    };
    for backup in backups {
        count(&mut uploading, open.upload(backup).await).await;
        if let Some(alpha) = variant.alpha {
            count(&mut optimizing, timed(open.client.optimize().target(alpha)).await.1).await;
        }
    }
    for (snapshot, backup) in open.client.snapshots().await.unwrap().iter().zip(backups) {
        open.restore(snapshot.id, backup).await;
    }
    open.close().await;
    let bytes: usize = backups.iter().map(Vec::len).sum();
    let (ratio, speed) =
        (bytes as f64 / store.bytes() as f64, megabytes_a_second(bytes, uploading.0));
    let ((_, ecalls, ocalls), (seconds, more_ecalls, more_ocalls)) = (uploading, optimizing);
    format!(
        "{ratio:.1} | {speed:.0} | {ecalls} | {ocalls} | {seconds:.0} | {more_ecalls} | {more_ocalls}"
    )
}
