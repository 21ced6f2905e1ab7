//! A stack that any thread pushes to and that is only ever emptied whole, so a pusher that stops holds
//! nobody up.
//!
//! The node that a pusher links to can be taken, freed and replaced by another at the same address before
//! its exchange. The list is then still right, but a pointer would carry the freed allocation's provenance.
//! So links are exposed addresses, which become pointers only in the thread that has taken the nodes.
//!
//! Model: `a_stack_hands_over_every_value_once_in_each_pushers_order`.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::{AtomicUsize, UnsafeCell};

/// The address that ends a list.
pub(super) const EMPTY: usize = 0;

/// A value on its way between threads. Aligned so that its address has four spare bits.
#[repr(align(16))]
pub(super) struct Node<T> {
    next: UnsafeCell<usize>,
    value: UnsafeCell<Option<T>>,
}

impl<T> Node<T> {
    pub(super) fn boxed(value: Option<T>) -> *mut Node<T> {
        Box::into_raw(Box::new(Node { next: UnsafeCell::new(EMPTY), value: UnsafeCell::new(value) }))
    }

    /// Sets a node's successor, and returns the one that it had.
    ///
    /// # Safety
    ///
    /// `node` is live, and no other thread can reach it.
    #[inline]
    pub(super) unsafe fn link(node: *mut Node<T>, next: usize) -> usize {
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

    /// Takes over a stack, and turns it so that the oldest node is first.
    ///
    /// # Safety
    ///
    /// `top` is `EMPTY` or the exposed address of a list of boxed nodes that no other thread can reach.
    pub(super) unsafe fn reversed(top: usize) -> Chain<T> {
        // SAFETY: the caller's promise.
        let (mut rest, mut reversed) = (unsafe { Chain::from_address(top) }, Chain::new());
        while let Some(node) = rest.pop_node() {
            // SAFETY: the node has left a chain, so it came from a `Box` and is ours.
            unsafe { reversed.push_node(node) };
        }
        reversed
    }

    /// Takes over a list as it lies.
    ///
    /// # Safety
    ///
    /// As for [`reversed`](Chain::reversed).
    pub(super) unsafe fn from_address(first: usize) -> Chain<T> {
        Chain(ptr::with_exposed_provenance_mut(first))
    }

    pub(super) fn into_address(self) -> usize {
        ManuallyDrop::new(self).0.expose_provenance()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_null()
    }

    /// Unlinks the first node, which the caller then owns.
    #[inline]
    pub(super) fn pop_node(&mut self) -> Option<*mut Node<T>> {
        let node = self.0;
        if node.is_null() {
            return None;
        }
        // SAFETY: the chain owns its nodes.
        self.0 = ptr::with_exposed_provenance_mut(unsafe { Node::link(node, EMPTY) });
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
        unsafe { Node::link(node, self.0.expose_provenance()) };
        self.0 = node;
    }
}

impl<T> Iterator for Chain<T> {
    type Item = T;

    #[inline]
    fn next(&mut self) -> Option<T> {
        let node = self.pop_node()?;
        // SAFETY: the node has left the chain, and came from a `Box`.
        unsafe {
            let value = Node::fill(node, None);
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

/// Values that any thread can add to, and any can take all at once.
pub struct Stack<T> {
    top: AtomicUsize,
    values: PhantomData<Chain<T>>,
}

// SAFETY: values only move through, from the thread that pushes to the one that takes.
unsafe impl<T: Send> Send for Stack<T> {}
// SAFETY: as above; no reference to a value is ever shared.
unsafe impl<T: Send> Sync for Stack<T> {}

impl<T> Default for Stack<T> {
    fn default() -> Stack<T> {
        Stack { top: AtomicUsize::new(EMPTY), values: PhantomData }
    }
}

impl<T> Stack<T> {
    /// Adds a value.
    pub fn push(&self, value: T) {
        let node = Node::boxed(Some(value));
        let mut top = self.top.load(Relaxed);
        loop {
            // SAFETY: the node is ours until the exchange succeeds.
            unsafe { Node::link(node, top) };
            // Release pairs with the Acquire in `take`: the node is written before it is read.
            match self.top.compare_exchange_weak(top, node.expose_provenance(), Release, Relaxed) {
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
        unsafe { Chain::reversed(self.top.swap(EMPTY, Acquire)) }
    }

    /// Whether there was nothing to take, a moment ago.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.top.load(Relaxed) == EMPTY
    }
}

impl<T> Drop for Stack<T> {
    fn drop(&mut self) {
        drop(self.take());
    }
}
