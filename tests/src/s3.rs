//! An S3 server on loopback: the `minio` that `$SEALSTORE_MINIO` names, or the `weed` that
//! `$SEALSTORE_SEAWEEDFS` does.

mod signed;

use std::{
    env, fs,
    net::{SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use sealstore_containers::Location;
use tempfile::TempDir;

const USER: &str = "sealstore-tests";
const PASSWORD: &str = "only-for-loopback";
/// SeaweedFS has these parts, and each has a port for HTTP and one for gRPC.
const SEAWEEDFS_PARTS: [&str; 4] = ["s3", "master", "volume", "filer"];

/// Which S3 server to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    /// A test that uses it needs `cfg(minio)`.
    Minio,
    /// A test that uses it needs `cfg(seaweedfs)`. It takes a few seconds to start.
    SeaweedFs,
}

/// A server with one empty bucket, called `bucket`. Dropping it ends it.
pub struct S3Server {
    program: Program,
    folder: TempDir,
    address: SocketAddr,
    process: Option<Child>,
    /// SeaweedFS puts these in `/tmp` whatever it is told, and leaves them there.
    sockets: Vec<String>,
    /// All its ports. That for S3 comes first.
    ports: [u16; 2 * SEAWEEDFS_PARTS.len()],
}

impl S3Server {
    /// Starts MinIO, and returns once it answers.
    pub fn start() -> Self {
        Self::start_program(Program::Minio)
    }

    /// Returns once the server answers.
    pub fn start_program(program: Program) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("data/bucket")).unwrap();
        let mut server = Self {
            program,
            folder,
            address: ([127, 0, 0, 1], 0).into(),
            process: None,
            sockets: Vec::new(),
            ports: Default::default(),
        };
        // Another test may take a port before the server has bound it.
        for _ in 0..3 {
            let listeners = server.ports.map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
            server.ports = listeners.map(|listener| listener.local_addr().unwrap().port());
            server.address.set_port(server.ports[0]);
            if server.run() {
                return server;
            }
            fs::remove_dir_all(server.folder.path().join("data")).unwrap();
            fs::create_dir_all(server.folder.path().join("data/bucket")).unwrap();
        }
        panic!("{}", server.log());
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
        self.sockets.drain(..).for_each(|socket| drop(fs::remove_file(socket)));
    }

    /// Starts it again, with the same objects and address.
    pub fn restart(&mut self) {
        assert!(self.run(), "{}", self.log());
    }

    /// Has `bucket` keep old versions, and leave a delete marker for each deletion.
    pub fn enable_versioning(&self) {
        let body = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
        assert_eq!(self.request("PUT", "/bucket?versioning", &[], body.as_bytes()).0, 200);
    }

    /// Makes a request with the server's credentials, and returns the answer's status and body.
    /// `target` is a path and any query, both URL-encoded. The names of `headers` are in lower case.
    pub fn request(
        &self,
        method: &str,
        target: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> (u16, Vec<u8>) {
        signed::request(self.address, method, target, headers, body).unwrap()
    }

    /// Returns true once the server answers, or false if it ends instead.
    fn run(&mut self) -> bool {
        self.kill();
        let mut command = match self.program {
            Program::Minio => self.minio(),
            Program::SeaweedFs => self.seaweedfs(),
        };
        let log = fs::File::create(self.folder.path().join("log")).unwrap();
        let command = command.current_dir(self.folder.path()).env("HOME", self.folder.path());
        self.process = Some(command.stdout(Stdio::null()).stderr(log).spawn().unwrap());
        while !self.is_ready() {
            if self.process.as_mut().unwrap().try_wait().unwrap().is_some() {
                return false;
            }
            thread::sleep(Duration::from_millis(50));
        }
        true
    }

    fn minio(&self) -> Command {
        let mut command = command_in("SEALSTORE_MINIO");
        command
            .args(["server", "--quiet", "--address", &self.address.to_string()])
            .arg(self.folder.path().join("data"))
            .envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        command
    }

    fn seaweedfs(&mut self) -> Command {
        let mut command = command_in("SEALSTORE_SEAWEEDFS");
        command
            .args(["-logtostderr", "server", "-dir=data", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"])
            .args(["-master.telemetry=false", "-s3", "-s3.port.iceberg=0"])
            // With a timeout, it now and then waits that long before it closes a connection.
            .arg("-s3.idleTimeout=0")
            .args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"])
            .args(["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"])
            .envs([("AWS_ACCESS_KEY_ID", USER), ("AWS_SECRET_ACCESS_KEY", PASSWORD)]);
        for (part, [http, grpc]) in SEAWEEDFS_PARTS.iter().zip(self.ports.as_chunks().0) {
            command.args([format!("-{part}.port={http}"), format!("-{part}.port.grpc={grpc}")]);
            self.sockets.push(format!("/tmp/seaweedfs-{part}-grpc-{grpc}.sock"));
        }
        command
    }

    fn is_ready(&self) -> bool {
        let status = |method, target| {
            signed::request(self.address, method, target, &[], &[]).map_or(0, |answer| answer.0)
        };
        match self.program {
            Program::Minio => status("GET", "/minio/health/cluster") == 200,
            // After a restart the bucket exists already.
            Program::SeaweedFs => matches!(status("PUT", "/bucket"), 200 | 409),
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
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

/// Runs the program that `variable` names, with nothing of this process's environment.
fn command_in(variable: &str) -> Command {
    let mut command = Command::new(env::var_os(variable).unwrap());
    command.env_clear();
    command
}
