//! Asks the daemon to read from the API server what a runtime does not say.

use std::{io, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::{sleep, timeout_at},
};

use crate::{
    attachment::Attachment,
    config::{Config, node::api_socket},
    decide::LiveNode,
    error::{Code, Error},
};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Which workload this pod belongs to.
    Pod { namespace: String, name: String, uid: Option<String> },
    /// What the host's Node is now.
    Node,
}

pub type Answer<T> = Result<Option<T>, String>;

impl Question {
    pub async fn ask<T: DeserializeOwned>(&self, config: &Config) -> Answer<T> {
        // After a reboot, the daemon starts together with the pods.
        loop {
            match timeout_at(config.deadline, self.ask_once(config)).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(answer) => return answer,
                Err(_) if config.time_left() > 2 * RETRY_PAUSE => sleep(RETRY_PAUSE).await,
                Err(error) => return Err(format!("cidrd-cni daemon does not answer: {error}")),
            }
        }
    }

    async fn ask_once<T: DeserializeOwned>(&self, config: &Config) -> io::Result<Answer<T>> {
        let (mut socket, mut answer) = (UnixStream::connect(api_socket(&config.ipam.data_dir)).await?, Vec::new());
        socket.write_all(&serde_json::to_vec(self)?).await?;
        socket.shutdown().await?;
        socket.read_to_end(&mut answer).await?;
        Ok(serde_json::from_slice(&answer)?)
    }
}

/// `None` on a network that does without the daemon, and for a static pod.
pub async fn read_node(config: &Config, attachment: &Attachment) -> Result<Option<LiveNode>, Error> {
    let Some(node) = config.node.as_ref().filter(|_| !attachment.is_of_static_pod()) else { return Ok(None) };
    let unknown = |why| format!("cannot tell whether the block is still that of Node {}: {why}", node.name);
    Question::Node.ask(config).await.map_err(|why| Error::new(Code::TryAgainLater, unknown(why)))
}
