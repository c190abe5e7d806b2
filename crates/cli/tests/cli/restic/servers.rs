//! Repositories that are not in a folder.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener},
    thread,
};

use sealstore_tests::s3::S3Server;

use super::*;
use crate::harness::noise;

/// Serves the reading part of restic's REST protocol at `/web/`, to the user `ann` with the password
/// `p@ss`. While the repository has a file called `refusing`, it refuses requests for content.
fn serve(repository: PathBuf) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let (status, body) = answer(&repository, &head).unwrap_or((404, Vec::new()));
            let head = format!(
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            stream.write_all(&[head.into_bytes(), body].concat()).ok();
        }
    });
    address
}

fn answer(repository: &Path, head: &[String]) -> Option<(u16, Vec<u8>)> {
    if !head.iter().any(|line| line == "authorization: Basic YW5uOnBAc3M=") {
        return Some((401, Vec::new()));
    }
    let path = head[0].strip_prefix("GET /web/")?.split(' ').next()?;
    if path.ends_with('/') {
        let item =
            |file: PathBuf| serde_json::json!({ "name": file.file_name().unwrap().to_str() });
        let items = paths_under(&repository.join(path)).into_iter().map(item);
        return Some((200, Value::from_iter(items).to_string().into()));
    }
    let path = path.strip_prefix("data/").map_or(path.into(), |id| format!("data/{id:.2}/{id}"));
    let bytes = fs::read(repository.join(path)).ok()?;
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let Some((first, last)) = range else { return Some((200, bytes)) };
    if repository.join("refusing").exists() {
        return Some((403, Vec::new()));
    }
    let [first, last] = [first, last].map(|number| number.parse::<usize>().unwrap());
    Some((206, bytes[first..bytes.len().min(last + 1)].to_vec()))
}

fn write_files(machine: &Machine) {
    machine.write("t/long", noise(1, 3 << 20));
    (0..20).for_each(|seed| machine.write(format!("t/{}/{seed}", seed % 4), noise(seed, 2000)));
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn a_rest_server_is_read_and_its_refusal_is_not_taken_for_damage() {
    let machine = with_repository("");
    write_files(&machine);
    back_up(&machine, "t");
    let address = serve(machine.path("repo"));
    let import =
        |login: &str| format!("import restic rest:http://{login}{address}/web --store s --json");

    let refused = machine.run(&import("ann:secret@")).exited(1);
    assert!(refused.stderr.contains("401") && !refused.stderr.contains("secret"));
    machine.write("repo/refusing", "");
    assert!(machine.run(&import("ann:p%40ss@")).exited(1).stderr.contains("403"));
    assert!(machine.column("snapshots --store s", "id").is_empty());

    fs::remove_file(machine.path("repo/refusing")).unwrap();
    let login = [("RESTIC_REST_USERNAME", "ann"), ("RESTIC_REST_PASSWORD", "p@ss")];
    let result = run(machine.command(&import("")).envs(login), b"").exited(0).json();
    assert_restores_alike(&machine, &result["snapshots"][0], "--store s");
}

#[test]
#[cfg_attr(not(all(restic, minio)), ignore = "needs SEALSTORE_RESTIC and SEALSTORE_MINIO")]
fn a_bucket_is_read() {
    let (machine, server) = (Machine::new(), S3Server::start());
    write_files(&machine);
    let mut variables = S3Server::variables(server.address()).to_vec();
    let location = format!("s3:http://{}/bucket/hosts/web", server.address());
    variables.extend([
        ("RESTIC_REPOSITORY".into(), location),
        ("RESTIC_PASSWORD".into(), PASSWORD.into()),
    ]);
    for line in ["init", "backup t"] {
        run(restic_command(&machine, line).envs(variables.clone()), b"").exited(0);
    }
    let machine = machine.with_variables(variables);
    let result = machine.json("import restic --store s");
    let id = result["snapshots"][0]["snapshot"]["id"].as_str().unwrap();
    machine.ok(&format!("restore {id} out --store s"));
    assert_eq!(describe(&machine.path("out/t")), describe(&machine.path("t")));

    let mut command = machine.command("import restic --store s");
    run(command.env_remove("AWS_SECRET_ACCESS_KEY"), b"").failed(1, "a bucket needs");
    run(command.env("AWS_SECRET_ACCESS_KEY", "wrong"), b"").failed(1, "the bucket cannot be read");
}
