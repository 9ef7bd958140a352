//! `cidrctl export` and `import`.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use cidrd::proto;
use futures::TryStreamExt;

use crate::{
    failure::Failure,
    input,
    output::json,
    session::Session,
    terminal::{self, note, progress},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cidrctl export backup.jsonl\n  cidrctl export | gzip > backup.jsonl.gz")]
pub struct ExportFlags {
    /// Replaced only once the new backup is whole [default: stdout]
    file: Option<PathBuf>,
    /// Include history, so that a restored server can say who held what before the backup
    #[arg(long)]
    history: bool,
    /// Go on writing backups this often, named by their time, into the folder FILE
    #[arg(long, value_name = "DURATION", value_parser = cidrd::text::parse_duration, requires = "file")]
    every: Option<std::time::Duration>,
    /// With --every: how many to keep
    #[arg(long, value_name = "N", default_value = "24", requires = "every")]
    keep: std::num::NonZero<usize>,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  cidrctl import backup.jsonl\n  gunzip < backup.jsonl.gz | cidrctl import - --dry-run"
)]
pub struct ImportFlags {
    /// A backup, or - for stdin
    file: PathBuf,
    /// Accept a backup that lacks what its exporter could not see; those blocks can then be granted again
    #[arg(long)]
    allow_partial: bool,
}

pub async fn export(session: &Session, flags: ExportFlags) -> Result<(), Failure> {
    let (Some(folder), Some(period)) = (&flags.file, flags.every) else {
        return export_once(session, flags.file.filter(|path| path != Path::new("-")), flags.history).await;
    };
    if !folder.is_dir() {
        return Err(Failure::input(format!("with --every, {} must be a folder that exists", folder.display())));
    }
    let stop = cidrd::program::stop_signal().map_err(Failure::io("handle signals"))?;
    tokio::select! {
        failure = export_regularly(session, folder, period, flags.keep.get(), flags.history) => failure.map(|never| match never {}),
        () = stop => Ok(()),
    }
}

async fn export_regularly(
    session: &Session,
    folder: &Path,
    period: std::time::Duration,
    keep: usize,
    history: bool,
) -> Result<std::convert::Infallible, Failure> {
    const RETRY: std::time::Duration = std::time::Duration::from_secs(5);
    let is_backup = |path: &PathBuf| {
        path.file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|it| it.starts_with("cidrd-") && it.ends_with("Z.jsonl"))
    };
    let prune = || -> io::Result<()> {
        let mut backups: Vec<_> =
            std::fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(is_backup).collect();
        backups.sort();
        backups.iter().rev().skip(keep).try_for_each(std::fs::remove_file)
    };
    loop {
        let path = folder.join(format!("cidrd-{}.jsonl", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
        let pause = match export_once(session, Some(path.clone()), history).await {
            Err(Failure::Server(error)) if error.is_unavailable() => {
                note(format_args!("waiting for the server: {error}"));
                RETRY
            }
            outcome => {
                outcome?;
                prune().map_err(Failure::io("remove old backups"))?;
                note(format_args!("wrote {}", path.display()));
                period.max(std::time::Duration::from_secs(1))
            }
        };
        tokio::time::sleep(pause).await;
    }
}

async fn export_once(session: &Session, path: Option<PathBuf>, history: bool) -> Result<(), Failure> {
    let writing = || Failure::io(format!("write {}", path.as_deref().unwrap_or(Path::new("-")).display()));
    let folder =
        path.as_ref().map(|path| path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new(".")));
    if path.as_ref().is_some_and(|path| path.exists() && !path.is_file()) {
        return Err(Failure::input("the backup's path is not a regular file; leave it out to write to stdout"));
    }
    let mut draft = folder.map(tempfile::NamedTempFile::new_in).transpose().map_err(writing())?;
    let bar = progress("exporting", "{bytes}", None);
    let cidrd::Export { is_partial, mut chunks, .. } = session.client.start_export(history).await?;
    if is_partial {
        bar.suspend(|| {
            note("warning: this backup is partial, since it lacks what is outside your scope; it cannot restore the server");
        });
    }
    let mut is_first = true;
    while let Some(chunk) = chunks.try_next().await? {
        if std::mem::take(&mut is_first) && history && chunk.starts_with(br#"{"cidrd_backup":{"version":1,"#) {
            bar.suspend(|| note("warning: this backup has no history, since the server is too old to export it"));
        }
        match &mut draft {
            Some(draft) => draft.write_all(&chunk).map_err(writing())?,
            None => bar.suspend(|| terminal::write(&chunk))?,
        }
        bar.inc(chunk.len() as u64);
    }
    if let (Some(draft), Some(path), Some(folder)) = (draft, &path, folder) {
        let keep = || -> io::Result<()> {
            draft.as_file().sync_all()?;
            draft.persist(path)?;
            File::open(folder)?.sync_all()
        };
        keep().map_err(writing())?;
    }
    Ok(())
}

pub async fn import(session: &Session, flags: ImportFlags) -> Result<(), Failure> {
    const CHUNK_BYTES: u64 = 256 << 10;
    let size = flags.file.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
    let bar = progress("importing", if size.is_some() { "{bar:30} {bytes}/{total_bytes}" } else { "{bytes}" }, size);
    let mut file = bar.wrap_read(input::open(&flags.file)?);
    let (sender, mut receiver) = tokio::sync::mpsc::channel(4);
    let (report, mut read_error) = tokio::sync::oneshot::channel();
    // After a read error the stream just ends, and the server refuses what it got as cut short.
    std::thread::spawn(move || {
        loop {
            let mut chunk = Vec::new();
            match file.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk) {
                Err(error) => return drop(report.send(error)),
                Ok(read) if read == 0 || sender.blocking_send(chunk).is_err() => return,
                Ok(_) => {}
            }
        }
    });
    let (client, chunks) = (&session.client, futures::stream::poll_fn(move |context| receiver.poll_recv(context)));
    let imported = if flags.allow_partial { client.import_partial(chunks).await } else { client.import(chunks).await };
    bar.finish_and_clear();
    if let Ok(error) = read_error.try_recv() {
        return Err(Failure::input(format!("cannot read {}: {error}", flags.file.display())));
    }
    let cidrd::Imported { pools, allocations, epoch, is_partial: partial, .. } = imported?;
    if partial {
        note("warning: the backup is partial; adopt the blocks that it lacks before any pool is resumed");
    }
    session.note_dry_run();
    if !session.dry_run && pools > 0 {
        note(
            "every pool is paused: adopt the grants made since the backup, and only then start the agents or run `cidrctl pool resume`",
        );
    }
    let text = || format!("imported {pools} pool(s) and {allocations} allocation(s)\n");
    session.out.show(text, || json(&proto::ImportResponse { pools, allocations, epoch, partial }))
}
