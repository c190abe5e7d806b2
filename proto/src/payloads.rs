//! Encodes the messages that cross the enclave's boundary, and leaves their payloads where they are.
//!
//! Any protobuf decoder reads the result, since the fields of a message may come in any order.

use core::mem;

use crate::{
    Rope,
    internal::{
        CoreReply, CoreRequest, HostReply, HostRequest, NewObject, Part, core_reply, core_request,
        host_reply, host_request,
    },
};

// Field numbers.
const CORE_REQUEST_STEP: u32 = 5;
const STEP_INPUT: u32 = 2;
const CORE_REPLY_PROGRESS: u32 = 5;
const PROGRESS_OUTPUT: u32 = 2;
const HOST_REQUEST_CREATE: u32 = 1;
const CREATE_OBJECTS: u32 = 1;
const OBJECT_PAYLOAD: u32 = 4;
const HOST_REPLY_PARTS: u32 = 3;
const PARTS_PARTS: u32 = 1;
const PART_PAYLOAD: u32 = 4;

impl From<core_request::Call> for Rope {
    fn from(call: core_request::Call) -> Self {
        let core_request::Call::Step(mut step) = call else {
            return Self::encode(&CoreRequest { call: Some(call) });
        };
        let input = mem::take(&mut step.input);
        only(CORE_REQUEST_STEP, with_each(Self::encode(&step), STEP_INPUT, input))
    }
}

impl From<core_reply::Reply> for Rope {
    fn from(reply: core_reply::Reply) -> Self {
        let core_reply::Reply::Progress(mut progress) = reply else {
            return Self::encode(&CoreReply { reply: Some(reply) });
        };
        let output = mem::take(&mut progress.output);
        only(CORE_REPLY_PROGRESS, with_each(Self::encode(&progress), PROGRESS_OUTPUT, output))
    }
}

impl From<host_request::Call> for Rope {
    fn from(call: host_request::Call) -> Self {
        let host_request::Call::Create(create) = call else {
            return Self::encode(&HostRequest { call: Some(call) });
        };
        let encode = |mut object: NewObject| {
            let payload = mem::take(&mut object.payload);
            with_each(Self::encode(&object), OBJECT_PAYLOAD, payload)
        };
        let objects = create.objects.into_iter().map(encode);
        only(HOST_REQUEST_CREATE, with_each(Self::default(), CREATE_OBJECTS, objects))
    }
}

impl From<host_reply::Reply> for Rope {
    fn from(reply: host_reply::Reply) -> Self {
        let host_reply::Reply::Parts(found) = reply else {
            return Self::encode(&HostReply { reply: Some(reply) });
        };
        let encode = |mut part: Part| {
            let payload = mem::take(&mut part.payload);
            Self::encode(&part).with_field(PART_PAYLOAD, payload)
        };
        let parts = found.parts.into_iter().map(encode);
        only(HOST_REPLY_PARTS, with_each(Self::default(), PARTS_PARTS, parts))
    }
}

/// A message with one field.
fn only(number: u32, value: Rope) -> Rope {
    Rope::default().with_field(number, value)
}

/// `message` with a repeated field.
fn with_each(message: Rope, number: u32, values: impl IntoIterator<Item: Into<Rope>>) -> Rope {
    values.into_iter().fold(message, |message, value| message.with_field(number, value))
}

#[cfg(test)]
mod tests {
    use alloc::{vec, vec::Vec};

    use prost::{Message, bytes::Bytes};

    use super::*;
    use crate::internal::{CreateObjects, Parts, Progress, Step};

    /// Decodes `rope`, which must have `payload` itself among its pieces.
    fn decode<M: Message + Default>(rope: Rope, payload: &Bytes) -> M {
        assert!(rope.clone().into_pieces().any(|piece| piece.as_ptr() == payload.as_ptr()));
        M::decode(&rope.into_vec()[..]).unwrap()
    }

    #[test]
    fn every_message_decodes_to_itself_and_shares_its_payload() {
        let payload = Bytes::from(vec![7; 300]);
        let pieces = || vec![Bytes::from("first"), Bytes::new(), payload.clone()];

        let call =
            core_request::Call::Step(Step { session: 1, input: pieces(), now: 2, park: true });
        assert_eq!(decode::<CoreRequest>(call.clone().into(), &payload).call, Some(call));

        let progress = Progress { turn: 3, output: pieces(), kept_bytes: 4, ..Default::default() };
        let reply = core_reply::Reply::Progress(progress);
        assert_eq!(decode::<CoreReply>(reply.clone().into(), &payload).reply, Some(reply));

        let object =
            |tail_length| NewObject { payload: pieces(), tail_length, ..Default::default() };
        let call =
            host_request::Call::Create(CreateObjects { objects: vec![object(5), object(6)] });
        assert_eq!(decode::<HostRequest>(call.clone().into(), &payload).call, Some(call));

        let part = |payload| Part { key_generation: 7, payload, ..Default::default() };
        let parts: Vec<_> = pieces().into_iter().map(part).chain([Part::default()]).collect();
        let reply = host_reply::Reply::Parts(Parts { parts });
        assert_eq!(decode::<HostReply>(reply.clone().into(), &payload).reply, Some(reply));
    }
}
