//! Child processes that end with the test, and show their log if it fails.

use std::{
    fs,
    io::Write,
    process::{Child, Command, Stdio},
};

use tempfile::NamedTempFile;

use super::{assert_mentions, becomes};

pub struct Process {
    child: Child,
    name: String,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let name = command.get_program().to_string_lossy().into_owned();
        let output = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot run {name}: {error}; tests/run installs it")),
            name,
            log,
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Waits for some text in the log.
    pub async fn logs(&mut self, text: &str) {
        becomes(true, async || !self.is_running() || self.log().contains(text)).await;
        assert_mentions(self.log(), &[text]);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        becomes(false, async || self.is_running()).await;
        self.child.wait().unwrap().code()
    }

    /// Waits for a failure whose message has these parts.
    pub async fn fails_with(&mut self, parts: &[&str]) {
        let code = self.exit_code().await;
        assert!(matches!(code, Some(1 | 2)), "exited with {code:?}");
        assert_mentions(self.log(), parts);
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    #[allow(unsafe_code)]
    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: no pointer is passed.
        assert_eq!(unsafe { libc::kill(self.id().cast_signed(), signal) }, 0);
        if signal == libc::SIGSTOP {
            // Its threads stop one by one, and the last could still answer a call.
            let (mut info, states) = (std::mem::MaybeUninit::uninit(), libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT);
            // SAFETY: `info` has room for what the call writes.
            assert_eq!(unsafe { libc::waitid(libc::P_PID, self.id(), info.as_mut_ptr(), states) }, 0);
        }
    }

    pub async fn terminate(&mut self) {
        self.signal(libc::SIGTERM);
        assert_eq!(self.exit_code().await, Some(0));
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        if std::thread::panicking() {
            let lines: Vec<_> = log.lines().collect();
            let shown = if self.name.contains("cidr") { 30 } else { 3 };
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(shown)..].join("\n"));
        } else {
            assert!(!log.contains("panicked at"), "{} panicked:\n{log}", self.name);
        }
    }
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, parts: &[&str]) -> String {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        assert_mentions(format!("{}{}", self.stdout, self.stderr), parts);
        self.stdout
    }
}

pub fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Ran {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_ref()).unwrap();
    std::io::Seek::rewind(&mut stdin).unwrap();
    let output = command.stdin(stdin).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}; tests/run installs it"));
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// A command from a line of words, which may be in single quotes.
pub fn words(program: &str, line: &str) -> Command {
    let mut command = Command::new(program);
    for (at, part) in line.split('\'').enumerate() {
        if at % 2 == 1 {
            command.arg(part)
        } else {
            command.args(part.split_whitespace())
        };
    }
    command
}
