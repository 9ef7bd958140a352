//! Stands between an agent and the API server, and lets a test interfere with chosen requests.

use std::{
    error::Error,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, BodyStream, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::{oneshot, watch},
};

use super::{PATIENCE, Process, Server, becomes, cluster::Cluster};

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Pass,
    /// The API server never sees it.
    LoseRequest,
    /// The API server acts on it, and the connection breaks.
    LoseReply,
    /// The API server never sees it, and the caller gets this HTTP status.
    Refuse(u16),
    /// The API server answers in JSON, whatever was asked for.
    AsJson,
}

#[derive(Default)]
struct State {
    seen: Vec<String>,
    traps: Vec<(String, oneshot::Sender<oneshot::Sender<Fate>>)>,
    blocked: Vec<String>,
    replies_lost: usize,
    are_watches_held: watch::Sender<bool>,
}

pub struct Proxy {
    pub address: String,
    pub kubeconfig: PathBuf,
    state: Arc<Mutex<State>>,
}

/// Catches the next request that starts so.
pub struct Trap(oneshot::Receiver<oneshot::Sender<Fate>>);

pub struct Caught(oneshot::Sender<Fate>);

impl Trap {
    pub async fn sprung(self) -> Caught {
        Caught(tokio::time::timeout(PATIENCE, self.0).await.expect("the request never came").unwrap())
    }
}

impl Caught {
    pub fn then(self, fate: Fate) {
        assert!(self.0.send(fate).is_ok(), "the caller gave up");
    }
}

impl Proxy {
    pub async fn start(cluster: &Cluster) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let state = Arc::<Mutex<State>>::default();
        let (shared, client) = (state.clone(), cluster.client.clone());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (state, client) = (shared.clone(), client.clone());
                let service = service_fn(move |request| forward(state.clone(), client.clone(), request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Self { kubeconfig: cluster.kubeconfig_for(&format!("http://{address}"), "unused"), address, state }
    }

    pub fn agent(&self, cluster: &Cluster, server: &Server, flags: &str) -> Process {
        Process::spawn(cluster.agent_command(server, flags).env("KUBECONFIG", &self.kubeconfig))
    }

    /// `start` is such as "PATCH /api/v1/nodes/a".
    pub fn trap(&self, start: &str) -> Trap {
        let (sender, receiver) = oneshot::channel();
        self.state.lock().unwrap().traps.push((start.to_owned(), sender));
        Trap(receiver)
    }

    /// For each of these writes in turn, kills an agent just before it, and the next agent just after it.
    pub async fn kill_around(&self, writes: &[String], start: impl Fn() -> Process) {
        for write in writes {
            for is_made in [false, true] {
                let (trap, mut agent) = (self.trap(write), start());
                let caught = trap.sprung().await;
                // Stopped, it keeps the connection open, and never learns what became of the write.
                agent.signal(libc::SIGSTOP);
                if is_made {
                    let lost = self.state.lock().unwrap().replies_lost;
                    caught.then(Fate::LoseReply);
                    becomes(lost + 1, async || self.state.lock().unwrap().replies_lost).await;
                }
                agent.kill();
            }
        }
    }

    /// From now on, loses the requests that start with one of these, and no others.
    pub fn block(&self, starts: &[&str]) {
        self.state.lock().unwrap().blocked = starts.iter().map(ToString::to_string).collect();
    }

    /// Meanwhile every watch stays open and falls behind, while other requests work.
    #[allow(dead_code)]
    pub fn hold_watches(&self, are_held: bool) {
        self.state.lock().unwrap().are_watches_held.send_replace(are_held);
    }

    pub fn count(&self, start: &str) -> usize {
        self.state.lock().unwrap().seen.iter().filter(|line| line.starts_with(start)).count()
    }
}

async fn forward(
    state: Arc<Mutex<State>>,
    client: kube::Client,
    request: Request<Incoming>,
) -> Result<Response<UnsyncBoxBody<Bytes, kube::Error>>, Box<dyn Error + Send + Sync>> {
    let (mut head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let line = format!("{} {}", head.method, head.uri);
    let is_watch = line.contains("watch=true");
    let (verdict, fate) = oneshot::channel();
    {
        let mut state = state.lock().unwrap();
        match state.traps.iter().position(|(start, _)| line.starts_with(start)) {
            Some(at) => drop(state.traps.remove(at).1.send(verdict)),
            None if state.blocked.iter().any(|start| line.starts_with(start)) => drop(verdict),
            None => drop(verdict.send(Fate::Pass)),
        }
        state.seen.push(line);
    }
    let fate = fate.await?;
    if fate == Fate::LoseRequest {
        return Err("lost".into());
    }
    if let Fate::Refuse(code) = fate {
        let status = serde_json::json!({"kind": "Status", "status": "Failure", "code": code, "message": "refused"});
        return Ok(Response::builder()
            .status(code)
            .body(kube::client::Body::from(status.to_string().into_bytes()).boxed_unsync())?);
    }
    head.headers.remove("authorization");
    if fate == Fate::AsJson {
        head.headers.remove("accept");
    }
    let reply = client.send(Request::from_parts(head, body.to_vec().into())).await?;
    state.lock().unwrap().replies_lost += usize::from(fate == Fate::LoseReply);
    if fate == Fate::LoseReply {
        return Err("lost".into());
    }
    let are_held = state.lock().unwrap().are_watches_held.subscribe();
    let hold = move |frame| {
        let mut are_held = are_held.clone();
        async move {
            are_held.wait_for(|&are_held| !are_held).await.ok();
            frame
        }
    };
    Ok(reply.map(|body| {
        if is_watch { StreamBody::new(BodyStream::new(body).then(hold)).boxed_unsync() } else { body.boxed_unsync() }
    }))
}

/// What a client says to a [`Relay`] before its own traffic.
#[derive(Clone, Copy)]
pub enum Handshake {
    None,
    HttpConnect,
    Socks5,
}

/// Carries TCP connections to one address, whichever the client asks for.
pub struct Relay {
    pub address: String,
    is_cut: watch::Sender<bool>,
    connections: Arc<Mutex<usize>>,
}

impl Relay {
    pub async fn start(handshake: Handshake, to: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let relay = Self { address, is_cut: watch::Sender::new(false), connections: Arc::default() };
        let (to, is_cut, connections) = (to.to_owned(), relay.is_cut.subscribe(), relay.connections.clone());
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                *connections.lock().unwrap() += 1;
                let (to, mut is_cut) = (to.clone(), is_cut.clone());
                tokio::spawn(async move {
                    handshake.accept(&mut client).await?;
                    let mut server = TcpStream::connect(to).await?;
                    tokio::select! {
                        biased;
                        _ = is_cut.wait_for(|&is_cut| is_cut) => {}
                        copied = copy_bidirectional(&mut client, &mut server) => return copied.map(drop),
                    }
                    std::future::pending().await
                });
            }
        });
        relay
    }

    /// While it is cut, every connection goes silent for good, and stays open.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }

    pub fn connections(&self) -> usize {
        *self.connections.lock().unwrap()
    }
}

impl Handshake {
    async fn accept(self, client: &mut TcpStream) -> std::io::Result<()> {
        match self {
            Self::None => Ok(()),
            Self::HttpConnect => {
                let mut head = Vec::new();
                while !head.ends_with(b"\r\n\r\n") {
                    head.push(client.read_u8().await?);
                }
                assert!(head.starts_with(b"CONNECT "));
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await
            }
            Self::Socks5 => {
                // Version 5 with one method, and then a request for an IPv4 address and a port.
                client.read_exact(&mut [0; 3]).await?;
                client.write_all(&[5, 0]).await?;
                let mut request = [0; 10];
                client.read_exact(&mut request).await?;
                assert_eq!(request[..4], [5, 1, 0, 1]);
                client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await
            }
        }
    }
}
