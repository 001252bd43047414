//! Moves bytes from one socket to another inside the kernel, by way of a pipe.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::descriptors::{Account, Descriptor};
use super::sys;

const SIZE: usize = 1 << 20;
/// A quarter of what Linux allows a user. A pipe is taken only while it has bytes in it, and without one bytes are copied.
static ALLOWANCE: Semaphore = Semaphore::const_new(16);

thread_local! {
    static FREE: RefCell<Vec<Ends>> = RefCell::default();
}

struct Ends {
    read: OwnedFd,
    write: OwnedFd,
    _rationed: ([Descriptor; 2], SemaphorePermit<'static>),
}

/// Bytes that have left one socket, and have not entered the other.
pub struct Spliced {
    ends: Option<Ends>,
    length: usize,
}

/// Closes this thread's pipes that are not taken.
pub(super) fn close_free_pipes() {
    FREE.take();
}

impl Spliced {
    /// An empty one, unless all pipes are taken or this platform has none.
    pub(super) fn new() -> Option<Spliced> {
        let ends = FREE.with_borrow_mut(Vec::pop).or_else(|| {
            let (permit, ration) = (ALLOWANCE.try_acquire().ok()?, || Descriptor::for_caller(&Account::default()).ok());
            let (_rationed, (read, write)) = (([ration()?, ration()?], permit), sys::new_pipe(SIZE).ok()?);
            Some(Ends { read, write, _rationed })
        });
        ends.is_some().then(|| Spliced { ends, length: 0 })
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub(super) fn fill_from(&mut self, socket: impl AsFd) -> io::Result<usize> {
        self.length = sys::splice(socket, &self.ends()?.write, SIZE)?;
        Ok(self.length)
    }

    pub(super) fn drain_into(&mut self, socket: impl AsFd) -> io::Result<usize> {
        sys::splice(&self.ends()?.read, socket, self.length).inspect(|sent| self.length -= sent)
    }

    /// For bytes that have to meet a fault after all.
    pub fn into_bytes(mut self) -> io::Result<Bytes> {
        let mut bytes = Vec::with_capacity(self.length);
        while self.length > 0 {
            self.length -= rustix::io::read(&self.ends()?.read, rustix::buffer::spare_capacity(&mut bytes))?;
        }
        Ok(bytes.into())
    }

    fn ends(&self) -> io::Result<&Ends> {
        self.ends.as_ref().ok_or(io::ErrorKind::BrokenPipe.into())
    }
}

impl Drop for Spliced {
    fn drop(&mut self) {
        let empty = self.ends.take().filter(|_| self.length == 0);
        let _ = FREE.try_with(|free| free.borrow_mut().extend(empty));
    }
}
