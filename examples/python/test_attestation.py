"""Each rule of attestation refuses what breaks it."""

import json
import subprocess
import unittest
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from attestation import CORE_CONTEXT, HEADER_CONTEXT, OWNERS_CONTEXT, judge
from identity import Pins
from protocol import AgentError, authority, service
from quote import check_quote

Key = ec.EllipticCurvePrivateKey
OLD, NEW, STRANGER = (ec.derive_private_key(secret, ec.SECP256R1()) for secret in (1, 2, 3))
NONCE = bytes(range(32))


def public(key: Key) -> bytes:
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)


def sign(context: bytes, body: bytes, *keys: Key) -> authority.Signed:
    signed = authority.Signed(body=body)
    for key in keys:
        value = key.sign(context + body, ec.ECDSA(hashes.SHA256()))
        signed.signatures.add(signer=public(key), value=value)
    return signed


def link(previous: bytes, owner: Key, *signers: Key) -> authority.Signed:
    keys = [authority.OwnerKey(signing_key=public(owner))]
    body = authority.Owners(previous=previous, keys=keys).SerializeToString()
    return sign(OWNERS_CONTEXT, body, *signers)


class ClaimsTest(unittest.TestCase):
    """The store has changed hands once since the identity was made."""

    def setUp(self) -> None:
        first = link(bytes(32), OLD, OLD)
        self.store = sha256(first.body).digest()
        self.header = authority.KeyHeader(serial=2, owners=[first, link(self.store, NEW, OLD, NEW)])
        self.pins = Pins(store=self.store, owners=self.store, header=1, shielded=False)
        self.claims = service.Claims(nonce=NONCE, state=service.STORE_STATE_READY)
        self.evidence = service.Evidence(in_process=service.InProcessEvidence())
        self.signer, self.context = NEW, HEADER_CONTEXT

    def judge(self) -> Pins:
        signed = sign(self.context, self.header.SerializeToString(), self.signer)
        self.claims.key_header = signed.SerializeToString()
        reply = service.AttestReply(claims=self.claims.SerializeToString(), evidence=self.evidence)
        return judge(reply, NONCE, self.pins, allow_unshielded=True)[1]

    def refused(self, reason: str) -> None:
        self.assertRaisesRegex(AgentError, reason, self.judge)

    def test_the_pins_follow_the_chain(self) -> None:
        owners = sha256(self.header.owners[1].body).digest()
        digest = sha256(self.header.SerializeToString()).digest()
        self.pins = self.judge()
        self.assertEqual(self.pins, Pins(self.store, owners, 2, False, digest))
        self.assertEqual(self.judge(), self.pins)

    def test_the_claims(self) -> None:
        self.claims.state = service.STORE_STATE_LOCKED
        self.refused("locked")
        self.claims.nonce = bytes(32)
        self.refused("replayed")

    def test_the_header_s_signature(self) -> None:
        self.signer = OLD
        self.refused("no owner signed")
        self.signer, self.context = NEW, OWNERS_CONTEXT
        self.refused("is false")

    def test_the_chain(self) -> None:
        for reason, second in {
            "gap": link(bytes(32), NEW, OLD, NEW),
            "consent": link(self.store, NEW, STRANGER, NEW),
            "without its signature": link(self.store, NEW, OLD),
        }.items():
            self.header.owners[1].CopyFrom(second)
            self.refused(reason)
        del self.header.owners[:]
        self.refused("names no owner")

    def test_the_pins(self) -> None:
        good = self.pins
        for reason, pins in {
            "another store": replace(good, store=bytes(32)),
            "owners are not": replace(good, owners=bytes(32)),
            "rolled back": replace(good, header=3),
            "swapped": replace(good, header=2, header_digest=bytes(32)),
            "for a shielded store": replace(good, shielded=True),
        }.items():
            self.pins = pins
            self.refused(reason)

    def test_the_core_must_have_the_key_that_the_header_names(self) -> None:
        self.header.core_key = public(OLD)
        self.refused("is false")
        statement = NONCE + sha256(self.header.SerializeToString()).digest()
        self.claims.core_signature = sign(CORE_CONTEXT, statement, OLD).signatures[0].value
        self.judge()
        self.claims.certificate = b"of another core"
        self.refused("is false")

    def test_no_flag_excuses_a_shielded_store_from_a_quote(self) -> None:
        self.header.enclave_policy.measurements.append(bytes(32))
        self.refused("no enclave serves it")
        self.evidence.dcap.quote = b"no quote"
        self.refused("does not verify")


class QuoteTest(unittest.TestCase):
    """Real quotes, which ship in the Rust package of dcap-qvl."""

    samples: Path

    @classmethod
    def setUpClass(cls) -> None:
        cargo = ["cargo", "metadata", "--format-version=1", "--filter-platform=host-tuple"]
        packages = json.loads(subprocess.check_output(cargo, cwd=Path(__file__).parent))["packages"]
        package = next(package for package in packages if package["name"] == "dcap-qvl")
        cls.samples = Path(package["manifest_path"]).with_name("sample")

    def setUp(self) -> None:
        self.evidence, self.now = self.sample("sgx"), datetime(2025, 7, 1, tzinfo=UTC)
        self.report_data = self.evidence.quote[368:432]
        self.policy = authority.EnclavePolicy(
            measurements=[self.evidence.quote[112:144]],
            tcb_statuses=["ConfigurationAndSWHardeningNeeded"],
            max_collateral_age_days=14,
        )

    def sample(self, name: str) -> service.DcapEvidence:
        evidence = service.DcapEvidence(quote=(self.samples / f"{name}_quote").read_bytes())
        texts = json.loads((self.samples / f"{name}_quote_collateral.json").read_text())
        for field in service.Collateral.DESCRIPTOR.fields:
            text = texts[field.name]
            value = bytes.fromhex(text) if field.type == field.TYPE_BYTES else text
            setattr(evidence.collateral, field.name, value)
        return evidence

    def check(self) -> None:
        check_quote(self.evidence, self.report_data, self.policy, self.now)

    def refused(self, reason: str) -> None:
        self.assertRaisesRegex(AgentError, reason, self.check)

    def test_a_good_quote_passes_until_a_rule_is_broken(self) -> None:
        self.check()
        self.policy.tcb_statuses[0] = "UpToDate"
        self.refused("TCB status")
        self.policy.advisories.append("INTEL-SA-00615")
        self.refused("TCB status")
        self.policy.advisories.append("INTEL-SA-00289")
        self.check()
        self.policy.min_tcb_evaluation = 18
        self.refused("TCB evaluation")
        self.policy.platforms.append(bytes(16))
        self.refused("platform")
        self.policy.min_security_version = 1
        self.refused("security version")
        self.policy.measurements[0] = bytes(32)
        self.refused("measurement")
        self.report_data = bytes(64)
        self.refused("other claims")
        self.now += timedelta(days=3)
        self.refused("too old")
        self.now += timedelta(days=30)
        self.refused("does not verify")

    def test_an_altered_quote(self) -> None:
        quote, self.report_data = self.evidence.quote, bytes(64)
        self.evidence.quote = quote[:368] + self.report_data + quote[432:]
        self.refused("does not verify")

    def test_a_virtual_machine_is_no_enclave(self) -> None:
        self.evidence = self.sample("tdx")
        self.refused("not of an SGX enclave")
