//! The pods controller's loop, around its real decision. It does not wait, so its safety rests on the order of its calls.

use cidrd::{Allocation, ReleaseRequest, kubernetes::User};

use crate::{
    programs::pods::{
        decide::{Identity, Object, Verdict, judge, objects},
        view::View,
    },
    world::{CLUSTER_ID, Simulation, now},
};

pub async fn pass(simulation: &Simulation) {
    for held in simulation.call(|world| world.list("cni")).await.unwrap_or_default() {
        check(simulation, held).await;
    }
}

async fn check(simulation: &Simulation, held: Allocation) -> Option<()> {
    let mut view = View::default();
    for object in objects(&held) {
        match object {
            Object::Node(name) => {
                let name = simulation.call(move |world| world.nodes.contains_key(&*name).then_some(name)).await?;
                view.nodes.extend(name.map(|name| (name, true)));
            }
            Object::Pod(path) => {
                let read = simulation
                    .call(move |world| Some((path.clone(), world.pods.get(path.split_once('/')?.1)?.clone())));
                view.pods.extend(read.await?);
            }
            Object::StatefulSet(path) => {
                view.ordinals.insert(path, 0..i64::from(simulation.call(|world| world.has_stateful_set).await?));
            }
            Object::Vm(_) => unreachable!("there is no VM"),
        }
    }
    match judge(&held, &Identity { name: "kubernetes".into(), ids: vec![CLUSTER_ID.into()] }, &view) {
        Verdict::Release(_) => {
            simulation.count("a release by the pods controller");
            simulation.call(move |world| drop(world.ledger.release(&now(), &ReleaseRequest::of(&held)))).await
        }
        Verdict::RemoveUser { node, .. } => {
            let mut labels = held.labels.clone();
            labels.remove(&User::key(&node));
            simulation.call(move |world| _ = world.relabel(&held, labels)).await
        }
        _ => None,
    }
}
