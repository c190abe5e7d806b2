//! A machine in a temporary folder, and the processes on it.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use rand::{RngCore, SeedableRng, rngs::StdRng};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Commands run in its folder, with `home` there as `$SEALSTORE_HOME`.
pub(crate) struct Machine(TempDir, Vec<(String, String)>);

pub(crate) struct Ran {
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

/// A process that is killed when this is dropped.
pub(crate) struct Running(pub Child);

pub(crate) struct Server {
    pub process: Running,
    pub url: String,
    log: PathBuf,
}

impl Machine {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap(), Vec::new())
    }

    /// A machine on which every command has these environment variables.
    pub(crate) fn with_variables(
        self,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        Self(self.0, variables.into_iter().collect())
    }

    /// A machine with a store in the folder `s`.
    pub(crate) fn with_store() -> Self {
        let machine = Self::new();
        machine.ok("init --store s");
        machine
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub(crate) fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub(crate) fn copy(&self, name: &str, to: &Path) {
        let copied = Command::new("cp").arg("-a").arg(self.path(name)).arg(to).status();
        assert!(copied.unwrap().success());
    }

    /// `line` is split at spaces.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sealstore"));
        command.args(line.split_whitespace()).current_dir(self.0.path()).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("TZ", "UTC");
        command.env("SEALSTORE_HOME", self.path("home")).env("HOME", self.path("user"));
        command.envs(self.1.iter().cloned());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn run(&self, line: &str) -> Ran {
        run(&mut self.command(line), b"")
    }

    pub(crate) fn ok(&self, line: &str) -> Ran {
        self.run(line).exited(0)
    }

    pub(crate) fn feed(&self, line: &str, input: &[u8]) -> Ran {
        run(&mut self.command(line), input).exited(0)
    }

    pub(crate) fn json(&self, line: &str) -> Value {
        self.ok(&format!("--json {line}")).json()
    }

    /// The field `name` of each object that the command lists.
    pub(crate) fn column(&self, line: &str, name: &str) -> Vec<String> {
        column(&self.json(line), name)
    }

    pub(crate) fn serve(&self, options: &str) -> Server {
        self.serve_with(options, &[])
    }

    pub(crate) fn serve_with(&self, options: &str, variables: &[(&str, PathBuf)]) -> Server {
        self.listen("serve", options, variables)
    }

    pub(crate) fn listen(
        &self,
        command: &str,
        options: &str,
        variables: &[(&str, PathBuf)],
    ) -> Server {
        let log = tempfile::NamedTempFile::new_in(self.0.path()).unwrap().keep().unwrap().1;
        let listen = if options.contains("--listen") { "" } else { "--listen 127.0.0.1:0" };
        let mut command = self.command(&format!("{command} {listen} {options}"));
        command.envs(variables.iter().cloned());
        let mut process = Running(command.stderr(File::create(&log).unwrap()).spawn().unwrap());
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let url = line.trim_end().strip_prefix("listening on ");
        let url = url.unwrap_or_else(|| panic!("{:?}", fs::read_to_string(&log))).into();
        Server { process, url, log }
    }
}

pub(crate) fn run(command: &mut Command, input: &[u8]) -> Ran {
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    output.into()
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let stderr = String::from_utf8(output.stderr).unwrap();
        Self { status: output.status.code(), stdout: output.stdout, stderr }
    }
}

impl Ran {
    #[track_caller]
    pub(crate) fn exited(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        self
    }

    /// Checks for no result, and one line of error that holds `advice`.
    #[track_caller]
    pub(crate) fn failed(self, status: i32, advice: &str) {
        let Self { stdout, stderr, .. } = self.exited(status);
        assert!(stderr.starts_with("error: ") && stderr.contains(advice), "{stderr}");
        assert_eq!((stderr.lines().count(), stdout.len()), (1, 0), "{stderr}");
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub(crate) fn wait(&mut self) -> Option<i32> {
        until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Server {
    /// Its host and port.
    pub(crate) fn address(&self) -> String {
        self.url.replace("https://", "")
    }

    /// The options that reach it as the owner.
    pub(crate) fn as_owner(&self) -> String {
        format!("--server {} --allow-unshielded", self.url)
    }

    pub(crate) fn as_identity(&self, file: &str) -> String {
        format!("{} --identity {file}", self.as_owner())
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// The status and the body that its `--metrics` port answers with.
    pub(crate) fn get(&self, path: &str) -> (u16, String) {
        let log = self.log();
        let address = log.split_once("http://").unwrap().1.split_once('/').unwrap().0;
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// The value of one sample, such as `sessions{rpc="upload"}`.
    pub(crate) fn metric(&self, sample: &str) -> Option<u64> {
        let lead = format!("sealstore_{sample} ");
        self.get("/metrics").1.lines().find_map(|line| line.strip_prefix(&lead)?.parse().ok())
    }

    /// The command that it told its owner to run.
    pub(crate) fn advice(&self) -> String {
        self.log().lines().find_map(|line| line.strip_prefix("  sealstore ")).unwrap().into()
    }

    pub(crate) fn stop(mut self) {
        self.process.signal(Signal::TERM);
        assert_eq!(self.process.wait(), Some(0), "{}", self.log());
    }
}

/// Runs `test` with the options that reach a new store: embedded, then through a daemon.
pub(crate) fn both_ways(test: impl Fn(&Machine, &str)) {
    test(&Machine::with_store(), "--store s");
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    let server = machine.serve("--store s");
    test(&machine, &server.as_identity("web.id"));
    server.stop();
}

pub(crate) fn column(list: &Value, name: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|item| item[name].as_str().unwrap().into()).collect()
}

pub(crate) fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// The deadline only turns a hang into a failure.
#[track_caller]
pub(crate) fn until(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(120), "it hangs");
        thread::sleep(Duration::from_millis(10));
    }
}
