"""Judges a reply to Attest, by the numbered steps of "Attesting" in docs/internals/protocol.md."""

from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256, sha512

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from identity import Pins
from protocol import AgentError, authority, require, service
from quote import check_quote

OWNERS_CONTEXT = b"sealstore owners v1"
HEADER_CONTEXT = b"sealstore key header v1"
CLAIMS_CONTEXT = b"sealstore claims v1"
CORE_CONTEXT = b"sealstore core v1"


def judge(
    reply: service.AttestReply, nonce: bytes, pins: Pins, *, allow_unshielded: bool
) -> tuple[bytes, Pins]:
    """Returns the core's certificate, and the pins moved on to the header in force."""
    # 1
    claims = service.Claims.FromString(reply.claims)
    require(claims.nonce == nonce, "the server replayed an old attestation")
    require(claims.state == service.STORE_STATE_READY, "the store is locked: ask its owner")

    # 2, 3
    signed = authority.Signed.FromString(claims.key_header)
    header = authority.KeyHeader.FromString(signed.body)
    chain, owners = follow_owners(header)
    require(bool(signers(signed, HEADER_CONTEXT) & owners), "no owner signed the key header")

    # 4
    require(chain[0] == pins.store, "the server has another store than this identity's")
    require(pins.owners in chain, "the store's owners are not those that this identity knows")
    require(header.serial >= pins.header, "the store's key header was rolled back")
    digest = sha256(signed.body).digest()
    is_fork = header.serial == pins.header and pins.header_digest not in (None, digest)
    require(not is_fork, "the store's key header was swapped for another of its serial")

    is_plain = not header.HasField("client_encryption")
    require(is_plain, "the store is client-encrypted, and this agent does not encrypt")

    if header.HasField("enclave_policy"):  # 5
        require(reply.evidence.HasField("dcap"), "the store is shielded, but no enclave serves it")
        report_data = sha512(CLAIMS_CONTEXT + reply.claims).digest()
        check_quote(reply.evidence.dcap, report_data, header.enclave_policy, datetime.now(UTC))
    else:  # 6
        require(not pins.shielded, "this identity is for a shielded store, and this one is not")
        require(
            allow_unshielded,
            "the store is unshielded, so its operator can read your data: "
            "pass --allow-unshielded to accept that",
        )
    if header.core_key:  # 8
        statement = authority.Signed(body=nonce + digest + claims.certificate)
        statement.signatures.add(signer=header.core_key, value=claims.core_signature)
        signers(statement, CORE_CONTEXT)
    pins = replace(pins, header=header.serial, header_digest=digest, owners=chain[-1])
    return claims.certificate, pins


def follow_owners(header: authority.KeyHeader) -> tuple[list[bytes], set[bytes]]:
    """Returns the digest of each link of the owner chain, and the keys of the last."""
    require(len(header.owners) > 0, "the key header names no owner")
    chain: list[bytes] = []
    keys_before: set[bytes] = set()
    for link in header.owners:
        owners = authority.Owners.FromString(link.body)
        keys = {key.signing_key for key in owners.keys}
        signed_by = signers(link, OWNERS_CONTEXT)
        if chain:
            require(owners.previous == chain[-1], "the owner chain has a gap")
            require(bool(signed_by & keys_before), "the owners changed without an owner's consent")
        require(keys - keys_before <= signed_by, "an owner's key was added without its signature")
        chain.append(sha256(link.body).digest())
        keys_before = keys
    return chain, keys_before


def signers(signed: authority.Signed, context: bytes) -> set[bytes]:
    """Returns the keys that signed, if every signature verifies."""
    for signature in signed.signatures:
        try:
            key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), signature.signer)
            key.verify(signature.value, context + signed.body, ec.ECDSA(hashes.SHA256()))
        except (InvalidSignature, ValueError):
            raise AgentError("a signature that the server showed is false") from None
    return {signature.signer for signature in signed.signatures}
