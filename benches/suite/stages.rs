//! The stages that only compute, each on one core and in bytes of plaintext a second.
//!
//! The trusted core keeps its codecs and cipher private, so their libraries are called as it
//! calls them.

use std::hint::black_box;

use criterion::{BatchSize, Bencher, Criterion, Throughput};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use sealstore_authority::Digest;
use sealstore_chunking::Chunker;
use sealstore_delta::{Encoder, decode};
use sealstore_server::Settings;
use sealstore_similarity::Method;
use zstd_safe::{CCtx, DCtx};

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
    let frames: Vec<_> = input.chunks(Settings::default().frame_size.as_u64() as usize).collect();

    let mut group = criterion.benchmark_group("stage");
    group.throughput(Throughput::Bytes(INPUT_BYTES as u64));
    group.bench_function("chunk", |b| b.iter(|| chunker.cuts(black_box(&input), true).count()));
    group.bench_function("fingerprint", |b| each(b, &chunks, |chunk| Digest::of(&[chunk])));
    for (name, method) in [("sketch/odess", Method::Odess), ("sketch/finesse", Method::Finesse)] {
        group.bench_function(name, |b| each(b, &chunks, |chunk| method.sketch(chunk).unwrap()));
    }
    delta(&mut group, &chunks);
    zstd(&mut group, &frames);
    lz4(&mut group, &frames);
    aes(&mut group, &frames);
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

fn zstd(group: &mut Group, frames: &[&[u8]]) {
    let (mut compressor, mut decompressor) = (CCtx::create(), DCtx::create());
    let compress = |frame: &[u8]| {
        let mut packed = vec![0; zstd_safe::compress_bound(frame.len())];
        let length = compressor.compress(&mut packed[..], frame, ZSTD_LEVEL).unwrap();
        packed.truncate(length);
        packed
    };
    codec(group, "zstd", frames, compress, |packed, plain| {
        decompressor.decompress(plain, packed).unwrap()
    });
}

fn lz4(group: &mut Group, frames: &[&[u8]]) {
    codec(group, "lz4", frames, lz4_flex::block::compress, |packed, plain| {
        lz4_flex::block::decompress_into(packed, plain).unwrap()
    });
}

fn codec(
    group: &mut Group,
    name: &str,
    frames: &[&[u8]],
    mut compress: impl FnMut(&[u8]) -> Vec<u8>,
    mut decompress: impl FnMut(&[u8], &mut [u8]) -> usize,
) {
    let packed: Vec<_> = frames.iter().map(|frame| (compress(frame), frame.len())).collect();
    group.bench_function(format!("{name}/compress"), |b| each(b, frames, |frame| compress(frame)));
    group.bench_function(format!("{name}/decompress"), |b| {
        each(b, &packed, |(packed, length)| {
            let mut plain = vec![0; *length];
            assert_eq!(decompress(packed, &mut plain), *length);
            plain
        });
    });
}

fn aes(group: &mut Group, frames: &[&[u8]]) {
    let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &data::noise(1, 32)).unwrap());
    // One nonce will do where nothing is secret.
    let nonce = || Nonce::assume_unique_for_key([0; 12]);
    let seal = |frame: &mut Vec<u8>| {
        key.seal_in_place_append_tag(nonce(), Aad::empty(), frame).unwrap();
    };
    let with_room_for_tags = || -> Vec<Vec<u8>> {
        let copy = |frame: &&[u8]| {
            let mut copy = Vec::with_capacity(frame.len() + AES_256_GCM.tag_len());
            copy.extend_from_slice(frame);
            copy
        };
        frames.iter().map(copy).collect()
    };
    let mut sealed = with_room_for_tags();
    sealed.iter_mut().for_each(seal);

    group.bench_function("aes-256-gcm/seal", |b| {
        let seal_all = |frames: &mut Vec<Vec<u8>>| frames.iter_mut().for_each(seal);
        b.iter_batched_ref(with_room_for_tags, seal_all, BatchSize::PerIteration);
    });
    group.bench_function("aes-256-gcm/open", |b| {
        each(b, &sealed, |sealed| {
            let mut frame = sealed.clone();
            key.open_in_place(nonce(), Aad::empty(), &mut frame).unwrap();
            frame
        });
    });
}
