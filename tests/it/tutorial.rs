//! The tutorial works as typed.

use crate::support::{
    manual::{Shell, examples},
    nodes::Nodes,
};

#[tokio::test]
#[ignore = "needs root and a kubelet; run tests/run"]
async fn the_tutorial_prints_what_it_shows() {
    let nodes = Nodes::not_started();
    Shell::start(&mut nodes.command("bash")).follow(&examples("tutorial.md", "1. Start", "Next")).await;
}
