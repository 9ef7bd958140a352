//! The URL of every view.

use cidrd::Allocation;

/// An owner that takes more than this in a URL is linked by its address, which keeps a page of them small.
const LONGEST_OWNER: usize = 200;

/// The views of one space.
#[derive(Clone)]
pub struct Links {
    pub space: String,
}

pub fn with_query(path: &str, pairs: &[(&str, &str)]) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(pairs.iter().filter(|(_, value)| !value.is_empty()));
    let query = query.finish();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}

fn segment(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

impl Links {
    pub fn new(space: &str) -> Self {
        Self { space: space.to_owned() }
    }

    pub fn plan(&self) -> String {
        format!("/spaces/{}", segment(&self.space))
    }

    pub fn pool(&self, name: &str) -> String {
        format!("{}/pools/{}", self.plan(), segment(name))
    }

    pub fn view(&self, name: &str, pairs: &[(&str, &str)]) -> String {
        with_query(&format!("{}/{name}", self.plan()), pairs)
    }

    pub fn owner(&self, owner: &str) -> String {
        self.view("allocation", &[("owner", owner)])
    }

    pub fn allocation(&self, held: &Allocation) -> String {
        match held.cidrs().next().filter(|_| segment(&held.owner).len() > LONGEST_OWNER) {
            Some(block) => self.view("allocation", &[("address", &block.to_string())]),
            None => self.owner(&held.owner),
        }
    }

    /// Answers once something that passes `filter` has changed after a revision.
    pub fn live(&self, filter: (&str, &str), revision: u64, epoch: &str) -> String {
        self.view("live", &[filter, ("after", &revision.to_string()), ("epoch", epoch)])
    }
}

/// Empty after the last page.
pub fn next_page(path: &str, pairs: &[(&str, &str)], token: &str, key: &str) -> String {
    if token.is_empty() { String::new() } else { with_query(path, &[pairs, &[(key, token)]].concat()) }
}
