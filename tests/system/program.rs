//! A program that faults stop and start. Its log has all of its runs.

use std::{
    cell::{Cell, RefCell},
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::Duration,
};

use tokio::time::sleep;

pub struct Program {
    log: PathBuf,
    /// Where this run starts in the log.
    offset: Cell<u64>,
    child: RefCell<Option<Child>>,
    /// Whether this run may end by itself.
    pub may_end: Cell<bool>,
}

#[allow(unsafe_code)]
pub fn signal(process: u32, signal: libc::c_int) {
    // SAFETY: no pointer is passed. The callers have not reaped the process, so the number is still its own.
    unsafe { libc::kill(process.cast_signed(), signal) };
}

pub fn append_to(log: &PathBuf) -> File {
    File::options().create(true).append(true).open(log).unwrap()
}

impl Program {
    pub fn new(log: PathBuf) -> Self {
        Self { log, offset: Cell::new(0), child: RefCell::new(None), may_end: Cell::new(false) }
    }

    pub fn start(&self, command: &mut Command) {
        self.kill();
        let log = append_to(&self.log);
        self.may_end.set(false);
        self.offset.set(log.metadata().unwrap().len());
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        self.child.replace(Some(child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"))));
    }

    pub fn id(&self) -> Option<u32> {
        self.child.borrow_mut().as_mut().and_then(|child| child.try_wait().unwrap().is_none().then(|| child.id()))
    }

    pub fn kill(&self) {
        if let Some(mut child) = self.child.take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    /// With SIGTERM.
    pub async fn stop(&self) {
        let Some(id) = self.id() else { return self.kill() };
        let mut child = self.child.take().unwrap();
        signal(id, libc::SIGTERM);
        while child.try_wait().unwrap().is_none() {
            sleep(Duration::from_millis(10)).await;
        }
    }

    pub async fn pause(&self, time: Duration) {
        self.id().into_iter().for_each(|id| signal(id, libc::SIGSTOP));
        sleep(time).await;
        self.id().into_iter().for_each(|id| signal(id, libc::SIGCONT));
    }

    /// Since it was last started.
    pub fn log(&self) -> String {
        let (mut file, mut bytes) = (File::open(&self.log).unwrap(), Vec::new());
        file.seek(SeekFrom::Start(self.offset.get())).and_then(|_| file.read_to_end(&mut bytes)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Its last words, if it has ended by itself.
    pub fn casualty(&self) -> Option<String> {
        let has_ended = self.child.borrow().is_some() && self.id().is_none() && !self.may_end.get();
        has_ended.then(|| format!("{} ends: {}", self.log.display(), self.log().lines().last().unwrap_or_default()))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.kill();
    }
}
