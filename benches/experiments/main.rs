//! Long experiments, each of which prints a Markdown table. See the README beside this.

#![expect(clippy::unwrap_used, reason = "an experiment that fails should stop the run")]

mod baselines;
mod fill;
mod generations;
mod load;
mod many;
mod pad;
mod store;
mod synthetic;
mod zipf;

use std::{env, path::Path, process::ExitCode};

#[tokio::main]
async fn main() -> ExitCode {
    let words: Vec<String> = env::args().skip(1).filter(|word| word != "--bench").collect();
    match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["baselines", series @ ..] if !series.is_empty() => {
            baselines::run(series.iter().map(Path::new)).await
        }
        ["generations"] => generations::run().await,
        ["fill", target, count] if let Ok(count) = count.parse() => {
            fill::run(Path::new(target), count).await
        }
        ["synthetic", target, containers, snapshots]
            if let (Ok(containers), Ok(snapshots)) = (containers.parse(), snapshots.parse()) =>
        {
            synthetic::run(Path::new(target), containers, snapshots, many::TENANTS).await
        }
        ["history", target, snapshots] if let Ok(snapshots) = snapshots.parse() => {
            synthetic::run(Path::new(target), snapshots, snapshots, 1).await
        }
        ["pad", store, chunks] if let Ok(chunks) = chunks.parse() => {
            pad::run(Path::new(store), chunks)
        }
        ["zipf", exponent] if let Ok(exponent) = exponent.parse() => zipf::run(exponent),
        ["many"] => many::run().await,
        ["load", binary, rest @ ..] if let Some(minutes) = load::minutes(rest) => {
            return load::run(Path::new(binary), minutes).await;
        }
        _ => {
            eprintln!(
                "name one experiment: baselines SERIES_FOLDER..., generations, many, zipf EXPONENT, fill FOLDER COUNT, synthetic FOLDER CONTAINERS SNAPSHOTS, history FOLDER SNAPSHOTS, pad STORE CHUNKS, or load SEALSTORE_BINARY [MINUTES]"
            );
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

fn megabytes_a_second(bytes: usize, seconds: f64) -> f64 {
    bytes as f64 / 1e6 / seconds
}
