//! One server, on a disk that can fill up or lose power.

use std::{fs, process::Command, time::Duration};

use fastrand::Rng;
use tokio::time::{Instant, sleep};

use super::{
    Site,
    load::Recorder,
    program::Program,
    transaction::{LONGEST_TTL, TOO_LARGE_FOR_SLED},
};
use crate::support::{Process, disk::Disk, run, words};

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Kill,
    KillAndKillInRecovery,
    PowerCut,
    PowerCutAndCutInRecovery,
    CrashInLargeTransaction,
    FullDisk,
    ClockJump,
}

pub const ROUND: [Fault; 8] = {
    use Fault::*;
    [
        Kill,
        CrashInLargeTransaction,
        KillAndKillInRecovery,
        PowerCut,
        PowerCut,
        PowerCutAndCutInRecovery,
        FullDisk,
        ClockJump,
    ]
};

pub struct OnSled {
    server: Process,
    program: Program,
    disk: Disk,
    large_transactions: u64,
}

fn spawn(program: &Program, disk: &Disk) -> Process {
    Process::spawn(program.complete(Command::new(&program.path).arg("--data-dir").arg(disk.path.join("data")), 0))
}

impl OnSled {
    pub fn start(program: Program) -> Self {
        let disk = Disk::ext4();
        Self { server: spawn(&program, &disk), program, disk, large_transactions: 0 }
    }

    /// How many the store has made.
    fn commits(&self) -> u64 {
        u64::from_be_bytes(*fs::read(self.disk.path.join("data/commits")).unwrap().first_chunk().unwrap())
    }

    fn crash(&mut self, with_power: bool) {
        if with_power {
            self.disk.cut_power();
        }
        self.server.kill();
        if with_power {
            self.disk.restore_power();
        }
        self.server = spawn(&self.program, &self.disk);
    }
}

impl Site for OnSled {
    type Fault = Fault;

    fn servers(&self) -> Vec<String> {
        vec![self.program.socket(0)]
    }

    fn casualty(&mut self) -> Option<String> {
        (!self.server.is_running()).then(|| self.server.log())
    }

    async fn inject(&mut self, fault: Fault, random: &mut Rng, recorder: &Recorder) {
        match fault {
            Fault::Kill | Fault::PowerCut => self.crash(matches!(fault, Fault::PowerCut)),
            Fault::KillAndKillInRecovery | Fault::PowerCutAndCutInRecovery => {
                // One whole start shows how long recovery takes.
                self.crash(false);
                let started = Instant::now();
                while self.server.is_running() && !self.server.log().contains("serving") {
                    sleep(Duration::from_millis(2)).await;
                }
                let moment = started.elapsed().mul_f64(random.f64());
                for pause in [moment, Duration::ZERO] {
                    self.crash(matches!(fault, Fault::PowerCutAndCutInRecovery));
                    sleep(pause).await;
                }
            }
            Fault::CrashInLargeTransaction => {
                // With no other change under way, the next commits are the journal's two, its mark, and the two parts.
                recorder.state().only_read = vec![0];
                sleep(LONGEST_TTL * 2).await;
                let last = self.commits() + 1 + self.large_transactions % 5;
                self.large_transactions += 1;
                let call = recorder.send_large(&self.program.socket(0), TOO_LARGE_FOR_SLED, random);
                while self.commits() < last && !call.is_finished() {
                    sleep(Duration::from_millis(1)).await;
                }
                self.crash(random.bool());
                call.await.unwrap();
                recorder.state().only_read.clear();
            }
            Fault::FullDisk => {
                let filler = self.disk.path.join("filler");
                run(words("fallocate", "--length 1T").arg(&filler), "").fails(1, &["No space left"]);
                // sled may reuse its own room for a while, or hang.
                let until = Instant::now() + Duration::from_secs(2);
                while self.server.is_running() && Instant::now() < until {
                    sleep(Duration::from_millis(10)).await;
                }
                if random.bool() {
                    self.crash(false);
                    sleep(Duration::from_millis(random.u64(..300))).await;
                }
                self.server.kill();
                fs::remove_file(filler).unwrap();
                run(words("sync", "--file-system").arg(&self.disk.path), "").ok();
                self.crash(false);
            }
            Fault::ClockJump => self.program.jump_clock(0, random),
        }
    }
}
