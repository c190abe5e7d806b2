//! An S3 server on loopback: the `minio` that `$SEALSTORE_MINIO` names.

use std::{
    env, fs,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use sealstore_containers::Location;
use tempfile::TempDir;

const USER: &str = "sealstore-tests";
const PASSWORD: &str = "only-for-loopback";

/// A server with one empty bucket, called `bucket`. Dropping it ends it.
pub struct S3Server {
    folder: TempDir,
    address: SocketAddr,
    process: Option<Child>,
}

impl S3Server {
    /// Returns once the server answers.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("data/bucket")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut server = Self { folder, address, process: None };
        server.restart();
        server
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Ends it with SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Starts it again, with the same objects and address.
    pub fn restart(&mut self) {
        self.kill();
        let program = env::var_os("SEALSTORE_MINIO").unwrap();
        let process = Command::new(program)
            .args(["server", "--quiet", "--address", &self.address.to_string()])
            .arg(self.folder.path().join("data"))
            .env_clear()
            .env("HOME", self.folder.path())
            .envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")])
            .stdout(Stdio::null())
            .stderr(fs::File::create(self.folder.path().join("log")).unwrap())
            .spawn();
        self.process = Some(process.unwrap());
        while !self.is_ready() {
            let has_ended = self.process.as_mut().unwrap().try_wait().unwrap().is_some();
            assert!(!has_ended, "{}", fs::read_to_string(self.folder.path().join("log")).unwrap());
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn is_ready(&self) -> bool {
        let mut answer = String::new();
        let asked = TcpStream::connect(self.address).and_then(|mut stream| {
            stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
            stream.read_to_string(&mut answer)
        });
        asked.is_ok() && answer.split(' ').nth(1) == Some("200")
    }

    /// The variables that lead a client to `address`, which is the server's or a proxy's.
    pub fn variables(address: SocketAddr) -> [(String, String); 3] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{address}")),
            ("AWS_ACCESS_KEY_ID", USER.into()),
            ("AWS_SECRET_ACCESS_KEY", PASSWORD.into()),
        ]
        .map(|(name, value)| (name.into(), value))
    }

    /// `url`, reached at `address` whatever the environment says.
    pub fn location_at(address: SocketAddr, url: &str) -> Location {
        let Ok(Location::Bucket(bucket)) = url.parse() else { panic!("{url} is no bucket") };
        Location::Bucket(bucket.with_variables(Self::variables(address)))
    }

    /// `url` on this server.
    pub fn location(&self, url: &str) -> Location {
        Self::location_at(self.address, url)
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        self.kill();
    }
}
