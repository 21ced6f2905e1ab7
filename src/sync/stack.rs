//! A pile that any thread adds to and that is only ever emptied whole.
//!
//! Nothing is popped singly, so a node cannot be freed and reused under a pusher's feet, and a
//! preempted pusher holds nobody up.
//!
//! Model: `a_stack_hands_over_every_value_once_in_each_pushers_order`.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::{AtomicPtr, UnsafeCell};

/// A value on its way between threads. Aligned so that a pointer to it has two spare bits.
#[repr(align(4))]
pub(super) struct Node<T> {
    pub(super) next: UnsafeCell<*mut Node<T>>,
    pub(super) value: UnsafeCell<Option<T>>,
}

impl<T> Node<T> {
    pub(super) fn boxed(value: Option<T>) -> *mut Node<T> {
        Box::into_raw(Box::new(Node {
            next: UnsafeCell::new(ptr::null_mut()),
            value: UnsafeCell::new(value),
        }))
    }

    /// Sets a node's successor, and returns the one that it had.
    ///
    /// # Safety
    ///
    /// `node` is live, and no other thread can reach it.
    #[inline]
    pub(super) unsafe fn link(node: *mut Node<T>, next: *mut Node<T>) -> *mut Node<T> {
        // SAFETY: the caller's promise.
        unsafe { (*node).next.with_mut(|slot| slot.replace(next)) }
    }

    /// Sets a node's value, and returns the one that it had.
    ///
    /// # Safety
    ///
    /// `node` is live, and no other thread can reach it.
    #[inline]
    pub(super) unsafe fn fill(node: *mut Node<T>, value: Option<T>) -> Option<T> {
        // SAFETY: the caller's promise.
        unsafe { (*node).value.with_mut(|slot| slot.replace(value)) }
    }
}

/// A list of nodes that one thread owns.
pub struct Chain<T>(*mut Node<T>);

// SAFETY: a chain owns its nodes, as a `Box` would.
unsafe impl<T: Send> Send for Chain<T> {}

impl<T> Chain<T> {
    pub(super) const fn new() -> Chain<T> {
        Chain(ptr::null_mut())
    }

    /// Takes over a pile, and turns it so that the oldest node is first.
    ///
    /// # Safety
    ///
    /// `top` is null or heads a list of boxed nodes that no other thread can reach.
    pub(super) unsafe fn reversed(mut top: *mut Node<T>) -> Chain<T> {
        let mut first: *mut Node<T> = ptr::null_mut();
        while !top.is_null() {
            // SAFETY: the caller's promise.
            let below: *mut Node<T> = unsafe { Node::link(top, first) };
            (first, top) = (top, below);
        }
        Chain(first)
    }

    /// Takes over a list as it lies.
    ///
    /// # Safety
    ///
    /// As for [`reversed`](Chain::reversed).
    pub(super) unsafe fn from_raw(first: *mut Node<T>) -> Chain<T> {
        Chain(first)
    }

    pub(super) fn into_raw(self) -> *mut Node<T> {
        ManuallyDrop::new(self).0
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_null()
    }

    /// Unlinks the first node, which the caller then owns.
    #[inline]
    pub(super) fn pop_node(&mut self) -> Option<*mut Node<T>> {
        let node: *mut Node<T> = self.0;
        if node.is_null() {
            return None;
        }
        // SAFETY: the chain owns its nodes.
        self.0 = unsafe { Node::link(node, ptr::null_mut()) };
        Some(node)
    }

    /// Puts a node in front.
    ///
    /// # Safety
    ///
    /// `node` came from a `Box`, and the caller gives it up.
    #[inline]
    pub(super) unsafe fn push_node(&mut self, node: *mut Node<T>) {
        // SAFETY: the caller's promise.
        unsafe { Node::link(node, self.0) };
        self.0 = node;
    }
}

impl<T> Iterator for Chain<T> {
    type Item = T;

    #[inline]
    fn next(&mut self) -> Option<T> {
        let node: *mut Node<T> = self.pop_node()?;
        // SAFETY: the node has left the chain, and came from a `Box`.
        unsafe {
            let value: Option<T> = Node::fill(node, None);
            drop(Box::from_raw(node));
            value
        }
    }
}

impl<T> Drop for Chain<T> {
    fn drop(&mut self) {
        while !self.is_empty() {
            self.next();
        }
    }
}

/// See the module's description.
pub struct Stack<T> {
    top: AtomicPtr<Node<T>>,
}

// SAFETY: values only move through, from the thread that pushes to the one that takes.
unsafe impl<T: Send> Send for Stack<T> {}
// SAFETY: as above; no reference to a value is ever shared.
unsafe impl<T: Send> Sync for Stack<T> {}

impl<T> Default for Stack<T> {
    fn default() -> Stack<T> {
        Stack { top: AtomicPtr::new(ptr::null_mut()) }
    }
}

impl<T> Stack<T> {
    /// Adds a value.
    pub fn push(&self, value: T) {
        let node: *mut Node<T> = Node::boxed(Some(value));
        let mut top: *mut Node<T> = self.top.load(Relaxed);
        loop {
            // SAFETY: the node is ours until the exchange succeeds.
            unsafe { Node::link(node, top) };
            // Release pairs with the Acquire in `take`: the node is written before it is read.
            match self.top.compare_exchange_weak(top, node, Release, Relaxed) {
                Ok(_) => return,
                Err(seen) => top = seen,
            }
        }
    }

    /// Takes everything, oldest first.
    pub fn take(&self) -> Chain<T> {
        if self.is_empty() {
            return Chain::new();
        }
        // SAFETY: the swap leaves the nodes to this thread alone.
        unsafe { Chain::reversed(self.top.swap(ptr::null_mut(), Acquire)) }
    }

    /// Whether there was nothing to take, a moment ago.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.top.load(Relaxed).is_null()
    }
}

impl<T> Drop for Stack<T> {
    fn drop(&mut self) {
        drop(self.take());
    }
}
