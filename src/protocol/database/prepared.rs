//! The texts of a connection's prepared statements, which drivers send once and then refer to by name.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use super::dialect::Stop;
use crate::spec::Sql;

const MAX_SIZE: usize = 32 << 20;
/// About what an entry takes beside its text.
const OVERHEAD: usize = 256;

pub type Text = Rc<Sql<'static>>;

pub struct Prepared<K> {
    texts: HashMap<K, Text>,
    size: usize,
}

impl<K> Default for Prepared<K> {
    fn default() -> Self {
        Prepared { texts: HashMap::new(), size: 0 }
    }
}

impl<K: Eq + Hash> Prepared<K> {
    pub fn check_room(&self) -> Result<(), Stop> {
        if self.size < MAX_SIZE { Ok(()) } else { Err(Stop::Unknown("its prepared statements take over 32 MiB")) }
    }

    pub fn insert(&mut self, name: K, text: Text) {
        self.size += text.size() + OVERHEAD;
        self.size -= self.texts.insert(name, text).map_or(0, |old| old.size() + OVERHEAD);
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, name: &Q) -> Option<Text>
    where
        K: Borrow<Q>,
    {
        self.texts.get(name).cloned()
    }

    pub fn remove<Q: Eq + Hash + ?Sized>(&mut self, name: &Q)
    where
        K: Borrow<Q>,
    {
        self.size -= self.texts.remove(name).map_or(0, |old| old.size() + OVERHEAD);
    }

    pub fn clear(&mut self) {
        self.texts.clear();
        self.size = 0;
    }
}
