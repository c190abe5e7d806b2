//! The body of a gRPC stream of `Tunnel` messages, as any gRPC library writes and reads it.
//!
//! tonic would copy each message into a buffer of its own, at both ends. Here the bytes of all but
//! the shortest are an HTTP/2 frame by themselves, so neither end has to.

use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::{Message, bytes::Bytes};
use sealstore_proto::{field_head, framing::Deframer, internal::Rpc, v1::Tunnel};
use tonic::{Code, Status, body::Body, codegen::http::HeaderMap};

/// The number of the field `tls` in a `Tunnel`.
const TUNNEL_TLS: u32 = 1;
/// What a `Tunnel` may have besides: its credit, and the heads of its fields.
const OTHER_BYTES: usize = 16;
/// Copying this much is cheaper than a frame of its own.
const SHORT_BYTES: usize = 16 << 10;

/// The methods of the service that carry a session.
pub const SESSION_METHODS: [(Rpc, &str); 6] = [
    (Rpc::Upload, "Upload"),
    (Rpc::Download, "Download"),
    (Rpc::List, "List"),
    (Rpc::Manage, "Manage"),
    (Rpc::Maintain, "Maintain"),
    (Rpc::Keys, "Keys"),
];

/// The body of a request. It keeps the memory of each message until that has been sent.
pub fn request_body(messages: impl Stream<Item = Tunnel> + Send + 'static) -> Body {
    let frames = messages.flat_map(|message| stream::iter(frames(message, SHORT_BYTES)));
    Body::new(StreamBody::new(frames.map(Ok::<_, Status>)))
}

/// The body of a response, which ends with the first error or else with success. Only a message of
/// more than `copied_bytes` keeps its memory until it has been sent.
pub fn response_body(
    messages: impl Stream<Item = Result<Tunnel, Status>> + Unpin + Send + 'static,
    copied_bytes: usize,
) -> Body {
    let frames = stream::unfold(Some(messages), move |messages| async move {
        let mut messages = messages?;
        Some(match messages.next().await.unwrap_or_else(|| Err(Status::ok(""))) {
            Ok(message) => (frames(message, copied_bytes).map(Ok).collect(), Some(messages)),
            Err(status) => {
                let mut trailers = HeaderMap::new();
                (vec![status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))], None)
            }
        })
    });
    Body::new(StreamBody::new(frames.flat_map(stream::iter)))
}

fn frames(
    Tunnel { mut tls, credit }: Tunnel,
    copied_bytes: usize,
) -> impl Iterator<Item = Frame<Bytes>> {
    let mut fields = Tunnel { credit, ..Default::default() }.encode_to_vec();
    field_head(TUNNEL_TLS, tls.len(), &mut fields);
    let length = u32::try_from(fields.len() + tls.len()).unwrap_or(u32::MAX);
    let copied = if tls.len() <= copied_bytes { std::mem::take(&mut tls) } else { Bytes::new() };
    // The zero says that the message is not compressed.
    let head = [&[0][..], &length.to_be_bytes(), &fields, &copied].concat();
    [head.into(), tls].into_iter().filter(|it| !it.is_empty()).map(Frame::data)
}

/// The messages in a body, each with up to `most_bytes` of a session, and last its status if that is
/// an error. A message may keep the memory of the frame that it came in.
pub fn messages(
    body: Body,
    most_bytes: usize,
) -> impl Stream<Item = Result<Tunnel, Status>> + Send {
    let malformed = |_| Status::invalid_argument("a gRPC message is not a Tunnel");
    let too_long = move |_| {
        let kib = most_bytes >> 10;
        Status::out_of_range(format!("a gRPC message is compressed, or longer than {kib} KiB"))
    };
    let mut deframer = Deframer::for_grpc();
    deframer.set_limit(most_bytes + OTHER_BYTES);
    stream::try_unfold(
        (body, Bytes::new(), deframer),
        move |(mut body, mut data, mut deframer)| async move {
            loop {
                if let Some(message) = deframer.pop().map_err(malformed)? {
                    return Ok(Some((message, (body, data, deframer))));
                }
                if !data.is_empty() {
                    // A frame may have any number of messages, so they are taken one at a time.
                    let piece = data.split_to(deframer.missing().min(data.len()));
                    deframer.push_shared(piece).map_err(too_long)?;
                    continue;
                }
                // An empty slice would keep the last frame's memory during the wait.
                data = Bytes::new();
                match body.frame().await.transpose()?.map(Frame::into_data) {
                    Some(Ok(next)) => data = next,
                    Some(Err(other)) => other.trailers_ref().map_or(Ok(()), check_status)?,
                    None if deframer.is_inside_a_message() => {
                        return Err(Status::internal("the stream ended inside a gRPC message"));
                    }
                    None => return Ok(None),
                }
            }
        },
    )
}

/// Fails if the headers or trailers of a response state an error.
pub fn check_status(headers: &HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|it| it.code() != Code::Ok).map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tonic::{
        Streaming,
        codec::{Codec, EncodeBody},
        codegen::http::StatusCode,
    };
    use tonic_prost::ProstCodec;

    use super::*;

    fn samples() -> Vec<Tunnel> {
        let message = |(length, credit)| Tunnel { tls: vec![7; length].into(), credit };
        [(0, 0), (0, 9), (127, 0), (128, u32::MAX), (70_000, 1), (1 << 20, 0)].map(message).into()
    }

    fn then_failure() -> impl Stream<Item = Result<Tunnel, Status>> + Unpin {
        stream::iter(samples().into_iter().map(Ok).chain([Err(Status::aborted("für 100%"))]))
    }

    fn all(received: impl Stream<Item = Result<Tunnel, Status>>) -> (Vec<Tunnel>, Option<String>) {
        let mut all: Vec<_> = received.collect().now_or_never().unwrap();
        let failure = all.pop_if(|it| it.is_err()).and_then(Result::err);
        let failure = failure.map(|it| format!("{:?}: {}", it.code(), it.message()));
        (all.into_iter().map(Result::unwrap).collect(), failure)
    }

    fn codec() -> ProstCodec<Tunnel, Tunnel> {
        ProstCodec::default()
    }

    #[test]
    fn tonic_reads_what_is_written_here() {
        let request = request_body(stream::iter(samples()));
        let request = Streaming::new_request(codec().decoder(), request, None, None);
        assert_eq!(all(request), (samples(), None));
        let read =
            |body| Streaming::new_response(codec().decoder(), body, StatusCode::OK, None, None);
        assert_eq!(all(read(response_body(then_failure().take(6), 200))), (samples(), None));
        let failure = Some("Aborted: für 100%".into());
        assert_eq!(all(read(response_body(then_failure(), 200))), (samples(), failure));
    }

    #[test]
    fn what_tonic_writes_is_read_here_however_it_is_cut() {
        for size in [3, 20_000, usize::MAX] {
            let body = EncodeBody::new_server(
                codec().encoder(),
                then_failure(),
                None,
                Default::default(),
                None,
            );
            let mut body = Body::new(body);
            let mut frames = Vec::new();
            while let Some(frame) = body.frame().now_or_never().unwrap() {
                match frame.unwrap().into_data() {
                    Ok(data) => {
                        frames.extend(data.chunks(size).map(|it| Frame::data(data.slice_ref(it))))
                    }
                    Err(trailers) => frames.push(trailers),
                }
            }
            let body = Body::new(StreamBody::new(stream::iter(frames).map(Ok::<_, Status>)));
            assert_eq!(all(messages(body, 1 << 20)), (samples(), Some("Aborted: für 100%".into())));
        }
    }

    #[test]
    fn a_frame_may_have_any_number_of_messages() {
        let body = Body::new(http_body_util::Full::new(Bytes::from(vec![0; 5 * 20_000])));
        assert_eq!(all(messages(body, 0)), (vec![Tunnel::default(); 20_000], None));
    }

    #[test]
    fn a_long_message_is_not_copied() {
        let sent = samples().pop().unwrap();
        let body = response_body(stream::iter([Ok(sent.clone())]), 200);
        assert_eq!(all(messages(body, 1 << 20)).0[0].tls.as_ptr(), sent.tls.as_ptr());
    }

    #[test]
    fn a_message_that_is_compressed_too_long_malformed_or_cut_short_is_refused() {
        for (bytes, code) in [
            (&b"\x01\0\0\0\0"[..], "OutOfRange"),
            (b"\0\0\x10\0\x11", "OutOfRange"),
            (b"\0\0\0\0\x01\xff", "InvalidArgument"),
            (b"\0\0\0\0\x02", "Internal"),
        ] {
            let body = Body::new(http_body_util::Full::new(Bytes::from_static(bytes)));
            let (received, failure) = all(messages(body, 1 << 20));
            assert!(received.is_empty() && failure.unwrap().starts_with(code));
        }
    }
}
