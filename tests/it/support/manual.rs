//! Runs the manual's commands, and compares what they print with what the page shows.
//!
//! A `sh` block is typed into a shell. The `text` block after it, if any, is its whole output, stderr included.
//! There, `...` stands for any words. Times, IDs and spacing may differ.

use std::{
    fs,
    io::Write,
    process::{Child, Command, Stdio},
};

use tempfile::NamedTempFile;

use super::becomes;

#[derive(Clone, Default)]
pub struct Example {
    pub commands: String,
    pub output: String,
}

/// The examples of a page under docs/, from the heading that starts with `from` up to that which starts with `until`.
pub fn examples(page: &str, from: &str, until: &str) -> Vec<Example> {
    let page = fs::read_to_string(format!("{}/docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let after = page.split_once(&format!("# {from}")).expect(from).1;
    let section = if until.is_empty() { after } else { after.split_once(&format!("# {until}")).expect(until).0 };
    let mut examples = Vec::new();
    for block in section.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => examples.push(Example { commands: commands.into(), ..Default::default() }),
            ("text", output) => examples.last_mut().unwrap().output = output.into(),
            _ => {}
        }
    }
    assert!(!examples.is_empty(), "no commands under {from:?}");
    examples
}

/// One bash, which keeps its variables and its jobs from one example to the next.
pub struct Shell {
    bash: Child,
    output: NamedTempFile,
}

impl Shell {
    pub fn start(bash: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || output.as_file().try_clone().unwrap();
        Self { bash: bash.stdin(Stdio::piped()).stdout(file()).stderr(file()).spawn().unwrap(), output }
    }

    /// What the commands print. None of them may fail.
    pub async fn run(&mut self, commands: &str) -> String {
        let printed = || fs::read_to_string(self.output.path()).unwrap();
        let start = printed().len();
        // bash reads a pipe line by line, so a shell that the commands open gets the lines that follow.
        writeln!(self.bash.stdin.as_ref().unwrap(), "trap 'echo @failed' ERR\n{commands}\necho @done").unwrap();
        becomes("@done\n", async || {
            let so_far = printed().split_off(start);
            if so_far.ends_with("@done\n") { "@done\n".into() } else { format!("{commands}\n{so_far}") }
        })
        .await;
        let output = printed()[start..].replace("@done\n", "");
        assert!(!output.contains("@failed"), "a command failed:\n{commands}\n{output}");
        output
    }

    pub async fn follow(&mut self, examples: &[Example]) {
        for Example { commands, output } in examples {
            let printed = self.run(commands).await;
            assert!(shows(output, &printed), "{commands}\nprinted:\n{printed}\nbut the page shows:\n{output}");
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.bash.kill().unwrap();
        self.bash.wait().unwrap();
    }
}

fn shows(page: &str, printed: &str) -> bool {
    fn matches(page: &[String], printed: &[String]) -> bool {
        match page.split_first() {
            None => printed.is_empty(),
            Some((word, rest)) if word == "..." => (0..=printed.len()).any(|at| matches(rest, &printed[at..])),
            Some((word, rest)) => printed.first() == Some(word) && matches(rest, &printed[1..]),
        }
    }
    let words = |text: &str| Vec::from_iter(text.split_whitespace().map(without_times_and_ids));
    matches(&words(page), &words(printed))
}

fn without_times_and_ids(word: &str) -> String {
    if humantime::parse_rfc3339(word).is_ok() {
        return "TIME".into();
    }
    let parts = word.split(['=', ',', '/']).filter(|part| uuid::Uuid::try_parse(part).is_ok());
    parts.fold(word.into(), |word, id| word.replace(id, "ID"))
}

#[test]
fn only_times_ids_and_what_the_page_leaves_out_may_differ() {
    let page = "a  10.0.0.0/24  2026-01-01T00:00:00Z  id=1b4e28ba-2fa1-11d2-883f-0016d3cca427\n...\nend";
    let printed = "a 10.0.0.0/24 2027-02-03T04:05:06Z id=9f1c0a52-7c0e-4f6b-9d57-3a1b2c3d4e5f\nmore words\nend\n";
    assert!(shows(page, printed));
    for (right, wrong) in [("10.0.0.0", "10.0.1.0"), ("id=", "uid="), ("end", "end error"), ("2027-", "")] {
        assert!(!shows(page, &printed.replace(right, wrong)), "{wrong}");
    }
    assert!(!shows("", "warning"));
}
