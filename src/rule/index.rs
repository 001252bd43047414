//! Finds the rules that could match a path, in time that does not grow with those that could not.

use std::borrow::Cow;

/// A trie over the literal beginnings of paths. A rule that names no path sits at the root.
pub struct PathIndex {
    nodes: Vec<Node>,
}

#[derive(Default)]
struct Node {
    rules: Vec<usize>,
    children: Vec<(u8, usize)>,
}

impl Default for PathIndex {
    fn default() -> Self {
        PathIndex { nodes: vec![Node::default()] }
    }
}

impl PathIndex {
    pub fn insert(&mut self, beginning: &[u8], rule: usize) {
        let mut at = 0;
        for &byte in beginning {
            at = self.child(at, byte).unwrap_or_else(|| {
                let new = self.nodes.len();
                self.nodes.push(Node::default());
                self.nodes[at].children.push((byte, new));
                new
            });
        }
        self.nodes[at].rules.push(rule);
    }

    /// In order, for any of `paths`.
    pub fn candidates<'a>(&self, paths: impl IntoIterator<Item = &'a [u8]>) -> Cow<'_, [usize]> {
        let mut found = Cow::from(&self.nodes[0].rules);
        for path in paths {
            let walk = path.iter().scan(0, |at, &byte| self.child(*at, byte).inspect(|next| *at = *next));
            walk.flat_map(|at| &self.nodes[at].rules).for_each(|rule| found.to_mut().push(*rule));
        }
        if let Cow::Owned(found) = &mut found {
            found.sort_unstable();
            found.dedup();
        }
        found
    }

    fn child(&self, at: usize, byte: u8) -> Option<usize> {
        self.nodes[at].children.iter().find(|(edge, _)| *edge == byte).map(|(_, child)| *child)
    }
}
