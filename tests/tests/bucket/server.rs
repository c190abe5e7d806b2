//! The S3 back end against a real server.

use std::sync::Mutex;

use sealstore_containers::{
    Error, Location, ObjectId, ObjectKind, ObjectName, storage::conformance,
};
use sealstore_tests::{
    relay::{Fate, relay},
    s3::{Program, S3Server},
};

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn the_s3_back_end_keeps_the_contract() {
    keeps_the_contract(Program::Minio);
}

#[test]
#[cfg_attr(not(seaweedfs), ignore = "needs SEALSTORE_SEAWEEDFS")]
fn the_s3_back_end_keeps_the_contract_on_seaweedfs() {
    keeps_the_contract(Program::SeaweedFs);
}

fn keeps_the_contract(program: Program) {
    let server = S3Server::start_program(program);
    let check = |url| {
        conformance::check(&server.location(url).open_or_create_storage().unwrap()).unwrap();
    };
    check("s3://bucket");
    lost_answers_and_refusals_are_made_up_for(&server);
    mistakes_are_explained(&server);
    // With versioning, SeaweedFS leaves out keys that follow delete markers.
    if program == Program::Minio {
        server.enable_versioning();
        check("s3://bucket/a/b");
    }
}

fn lost_answers_and_refusals_are_made_up_for(server: &S3Server) {
    let fates = Mutex::new([Fate::Refuse, Fate::LoseAnswer, Fate::Pass].into_iter().cycle());
    let address = relay(server.address(), move |_| fates.lock().unwrap().next().unwrap());
    let storage = S3Server::location_at(address, "s3://bucket/lossy/store");
    let storage = storage.open_or_create_storage().unwrap();
    for id in 1..=2 {
        let name = ObjectName { kind: ObjectKind::LogEntry, id: ObjectId(id) };
        storage.create(name, &[b"first"]).unwrap();
        assert!(matches!(storage.create(name, &[b"firs"]), Err(Error::AlreadyExists)));
        assert_eq!(storage.read(name, 0, 9).unwrap(), b"first");
        assert_eq!(storage.replace_counting_attempts(name, &[b"second"]).unwrap(), 3);
    }
}

fn mistakes_are_explained(server: &S3Server) {
    let problem = |location: Location| location.open_storage().err().unwrap().to_string();
    assert!(problem(server.location("s3://missing")).contains("check the bucket's name"));
    assert!(problem(server.location("s3://bucket/none")).contains("is not a store"));
    let Location::Bucket(bucket) = server.location("s3://bucket") else { unreachable!() };
    let wrong = [("AWS_SECRET_ACCESS_KEY".into(), "wrong".into())];
    let bucket =
        bucket.with_variables(S3Server::variables(server.address()).into_iter().chain(wrong));
    assert!(problem(Location::Bucket(bucket)).contains("check the credentials"));
    let above = server.location("s3://bucket/lossy").open_or_create_storage();
    assert!(above.err().unwrap().to_string().contains("is not empty"));
}
