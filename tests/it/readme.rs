//! The README's commands work as typed.

use crate::{
    support::{
        Server, assert_mentions,
        manual::{Example, examples},
        run, words,
    },
    task_pages::shell,
};

const README: &str = include_str!("../../README.md");

/// Starts the README's server, and types those commands of its short run that use this program.
async fn try_it(program: &str) -> Server {
    let flags = README.lines().find_map(|line| line.strip_prefix("cargo run -- ")).unwrap();
    let server = Server::start(flags.split('#').next().unwrap()).await;
    let steps: Vec<_> = examples("../README.md", "Try it", "Is it for you?")
        .into_iter()
        .filter(|step| step.commands.starts_with(program))
        .map(|step| Example { commands: step.commands.replace("127.0.0.1:7431", &server.address), ..step })
        .collect();
    shell(&server).follow(&steps).await;
    assert_eq!(server.held_by("web-01").await, "10.32.0.0/24");
    server
}

#[tokio::test]
async fn the_short_run_prints_what_it_shows() {
    try_it("cidrctl").await;
}

#[tokio::test]
#[ignore = "needs grpcurl; run tests/run"]
async fn the_grpcurl_lines_work_by_reflection_alone() {
    let server = try_it("grpcurl").await;
    let grpcurl =
        |line: &str| run(&mut words("grpcurl", &format!("-plaintext {}", line.replace("SERVER", &server.address))), "");
    assert_mentions(grpcurl("SERVER list").ok(), &["grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"]);
    assert_mentions(grpcurl("SERVER describe cidrd.v1.IpamService.Allocate").ok(), &["Retry: safe"]);
    grpcurl(r#"-d '{"owner":"b","pool":"none"}' SERVER cidrd.v1.IpamService/Allocate"#)
        .fails(69, &["NotFound", "\"reason\": \"POOL_NOT_FOUND\""]);
}

#[tokio::test]
async fn older_clients_find_the_api_through_reflection_v1alpha() {
    use tonic_reflection::pb::v1alpha::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };
    let server = Server::start("").await;
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let replies =
        ServerReflectionClient::new(server.channel()).server_reflection_info(futures::stream::iter([request])).await;
    assert_mentions(format!("{:?}", replies.unwrap().into_inner().message().await), &["cidrd.v1.IpamService"]);
}
