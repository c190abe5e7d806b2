//! The stages that only compute, each on one core and in bytes of plaintext a second.

use std::hint::black_box;

use bytes::Bytes;
use criterion::{BatchSize, Bencher, Criterion, Throughput};
use sealstore_chunking::Chunker;
use sealstore_delta::{Encoder, decode};
use sealstore_format::{Codec, Codecs, Fingerprint, TAG_BYTES};
use sealstore_keys::Cipher;
use sealstore_server::Settings;
use sealstore_similarity::Method;

use crate::data::{self, MIB};

const INPUT_BYTES: usize = 8 * MIB;
const ZSTD_LEVEL: i32 = 3;

type Group<'a> = criterion::BenchmarkGroup<'a, criterion::measurement::WallTime>;

pub(crate) fn run(criterion: &mut Criterion) {
    let input = data::records(INPUT_BYTES);
    let chunker = Chunker::default();
    let mut rest = &input[..];
    let chunks: Vec<_> =
        chunker.cuts(&input, true).map(|length| rest.split_off(..length).unwrap()).collect();

    let mut group = criterion.benchmark_group("stage");
    group.throughput(Throughput::Bytes(INPUT_BYTES as u64));
    group.bench_function("chunk", |b| b.iter(|| chunker.cuts(black_box(&input), true).count()));
    group.bench_function("agent-hash", |b| each(b, &chunks, |it| sealstore_blake3::hash(it)));
    group.bench_function("fingerprint/one-by-one", |b| each(b, &chunks, |it| Fingerprint::of(it)));
    group.bench_function("fingerprint/together", |b| {
        b.iter(|| Fingerprint::of_each(black_box(&chunks)))
    });
    for (name, method) in [("sketch/odess", Method::Odess), ("sketch/finesse", Method::Finesse)] {
        group.bench_function(name, |b| each(b, &chunks, |chunk| method.sketch(chunk).unwrap()));
    }
    delta(&mut group, &chunks);
    for (name, codec) in [("zstd", Codec::Zstd), ("lz4", Codec::Lz4)] {
        frames(&mut group, name, &input, (codec, codec));
    }
    frames(&mut group, "incompressible", &data::noise(1, INPUT_BYTES), (Codec::Zstd, Codec::None));
    cipher(&mut group, &input);
    group.finish();
}

/// Times a pass of `work` over all of `items`.
fn each<T, R>(bencher: &mut Bencher, items: &[T], mut work: impl FnMut(&T) -> R) {
    bencher.iter(|| items.iter().for_each(|item| drop(black_box(work(black_box(item))))));
}

fn delta(group: &mut Group, chunks: &[&[u8]]) {
    let mut encoder = Encoder::new();
    let mut encode = |base: &[u8], target: &[u8]| {
        let mut delta = Vec::new();
        encoder.encode(base, target, target.len()).unwrap().write(0, &mut delta);
        delta
    };
    let apply = |base: &[u8], delta: &[u8], length| {
        let mut target = Vec::with_capacity(length);
        decode(base, delta, length, &mut target).unwrap();
        target
    };
    let cases: Vec<_> = (chunks.iter().zip(0..))
        .map(|(&target, seed)| {
            let base = data::edited(seed, target);
            let delta = encode(&base, target);
            assert!(apply(&base, &delta, target.len()) == target);
            (base, target, delta)
        })
        .collect();
    group.bench_function("delta/encode", |b| {
        each(b, &cases, |(base, target, _)| encode(base, target));
    });
    group.bench_function("delta/decode", |b| {
        each(b, &cases, |(base, target, delta)| apply(base, delta, target.len()));
    });
}

fn cut_into_frames(input: &[u8]) -> Vec<Bytes> {
    let frame_bytes = Settings::default().frame_size.as_u64() as usize;
    input.chunks(frame_bytes).map(Bytes::copy_from_slice).collect()
}

/// Compresses and decompresses with the codec that is `asked` for. The core must `choose` the other.
fn frames(group: &mut Group, name: &str, input: &[u8], (asked, chosen): (Codec, Codec)) {
    let (codecs, frames) = (Codecs::default(), cut_into_frames(input));
    let compress = |frame: &Bytes| codecs.compress(asked, ZSTD_LEVEL, frame.clone()).unwrap();
    let decompress = |((codec, packed), frame): &((Codec, Bytes), &Bytes)| {
        codecs.decompress(Vec::new(), *codec, packed.clone(), frame.len()).unwrap()
    };
    let packed: Vec<_> = frames.iter().map(compress).zip(&frames).collect();
    assert!(packed.iter().all(|it| it.0.0 == chosen && decompress(it) == it.1));
    group.bench_function(format!("frame/{name}/compress"), |b| each(b, &frames, compress));
    if chosen != Codec::None {
        group.bench_function(format!("frame/{name}/decompress"), |b| each(b, &packed, decompress));
    }
}

fn cipher(group: &mut Group, input: &[u8]) {
    // One key and one nonce will do where nothing is secret.
    let cipher = Cipher::derive(&[1; 32], &[2; 32], &[b"bench"]).unwrap();
    let frames = cut_into_frames(input);
    let with_room_for_tags = || -> Vec<Vec<u8>> {
        let copy = |frame: &Bytes| {
            let mut copy = Vec::with_capacity(frame.len() + TAG_BYTES);
            copy.extend_from_slice(frame);
            copy
        };
        frames.iter().map(copy).collect()
    };
    let encrypt_all = |frames: Vec<Vec<u8>>| -> Vec<Bytes> {
        frames.into_iter().map(|frame| cipher.encrypt(0, frame).unwrap()).collect()
    };
    let encrypted = encrypt_all(with_room_for_tags());
    group.bench_function("frame/encrypt", |b| {
        b.iter_batched(with_room_for_tags, encrypt_all, BatchSize::PerIteration);
    });
    group.bench_function("frame/decrypt", |b| {
        each(b, &encrypted, |frame| cipher.decrypt(0, frame).unwrap());
    });
}
