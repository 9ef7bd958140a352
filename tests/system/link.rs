//! The network between one program and its servers.

use std::io;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::JoinSet,
};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Flow {
    #[default]
    Open,
    /// What is sent meanwhile arrives afterwards, even if its sender has given up.
    Cut,
    /// Calls arrive, and their replies wait.
    OneWay,
}

pub struct Link {
    /// One for each server.
    addresses: Vec<String>,
    pub flow: watch::Sender<Flow>,
    resets: watch::Sender<()>,
    _listeners: JoinSet<()>,
}

impl Link {
    pub async fn to(servers: &[String]) -> Self {
        let (flow, resets) = (watch::Sender::default(), watch::Sender::default());
        let (mut addresses, mut listeners) = (Vec::new(), JoinSet::new());
        for server in servers {
            let listener = TcpListener::bind((crate::support::own_loopback(), 17431)).await.unwrap();
            addresses.push(listener.local_addr().unwrap().to_string());
            let (server, flow, resets) = (server.clone(), flow.clone(), resets.clone());
            listeners.spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(carry(client, server.clone(), flow.subscribe(), resets.subscribe()));
                }
            });
        }
        Self { addresses, flow, resets, _listeners: listeners }
    }

    pub fn urls(&self, scheme: &str) -> String {
        Vec::from_iter(self.addresses.iter().map(|address| format!("{scheme}://{address}"))).join(",")
    }

    /// Breaks every connection, and loses what waits.
    pub fn reset(&self) {
        self.resets.send_replace(());
    }
}

async fn carry(
    mut client: TcpStream,
    server: String,
    flow: watch::Receiver<Flow>,
    mut resets: watch::Receiver<()>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let calls = copy(from_client, to_server, flow.clone(), |flow| *flow != Flow::Cut);
    let replies = copy(from_server, to_client, flow, |flow| *flow == Flow::Open);
    tokio::select! {
        _ = resets.changed() => Ok(()),
        (sent, _) = futures::future::join(calls, replies) => sent,
    }
}

async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut flow: watch::Receiver<Flow>,
    passes: fn(&Flow) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let count = from.read(&mut buffer).await.unwrap_or(0);
        flow.wait_for(passes).await.map(drop).map_err(io::Error::other)?;
        if count == 0 {
            return to.shutdown().await;
        }
        to.write_all(&buffer[..count]).await?;
    }
}
