//! Running the real code under loom.
//!
//! loom's atomics cannot lie in shared memory or in NCCL's layouts. So these have the layout of the
//! standard ones, and a model gives each address that it cares about a *shadow* in loom, which then
//! takes its place. Plain bytes get a shadow too, with which loom finds races. Without a shadow, as in
//! all other tests, they are the standard atomics.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;

type Site = &'static Location<'static>;

#[derive(Default)]
struct State {
    atomics: BTreeMap<usize, Rc<loom::sync::atomic::AtomicU64>>,
    bytes: BTreeMap<usize, Rc<UnsafeCell<()>>>,
    /// Where an ordering other than `Relaxed` was asked for.
    ordered: BTreeSet<Site>,
    /// The one of those that gets `Relaxed` instead.
    weakened: Option<Site>,
}

thread_local! {
    /// loom's threads all run on the test's.
    static STATE: RefCell<State> = RefCell::default();
}

/// Checks `model` in every execution that the memory model allows. Then weakens, in turn, each ordering
/// that it has met in `file`, and requires that to fail. There must be `orderings` of them.
pub fn check(file: &str, orderings: usize, model: fn()) {
    let run = |weakened| {
        STATE.set(State { weakened, ..State::default() });
        let execution = move || {
            STATE.with_borrow_mut(|state| (state.atomics, state.bytes) = Default::default());
            model();
        };
        let outcome =
            catch_unwind(AssertUnwindSafe(|| loom::model::Builder::new().check(execution)));
        (outcome.is_ok(), STATE.take().ordered)
    };
    let (holds, mut sites) = run(None);
    assert!(holds, "the model fails");
    sites.retain(|site| site.file().ends_with(file));
    assert_eq!(sites.len(), orderings, "{sites:#?}");
    for site in sites {
        assert!(!run(Some(site)).0, "the model holds though the ordering at {site} is relaxed");
    }
}

/// Gives a byte a shadow. Call it before the model's threads start.
pub fn shadow_byte(byte: *const u8) {
    let shadow = Rc::new(UnsafeCell::new(()));
    STATE.with_borrow_mut(|state| state.bytes.insert(byte.addr(), shadow));
}

fn shadows(start: *const u8, length: usize) -> Vec<Rc<UnsafeCell<()>>> {
    let range = start.addr()..start.addr() + length;
    STATE.with_borrow(|state| state.bytes.range(range).map(|(_, cell)| cell.clone()).collect())
}

pub fn reads(start: *const u8, length: usize) {
    shadows(start, length).iter().for_each(|cell| cell.with(|_| ()));
}

pub fn writes(start: *const u8, length: usize) {
    shadows(start, length).iter().for_each(|cell| cell.with_mut(|_| ()));
}

#[track_caller]
fn in_effect(order: Ordering) -> Ordering {
    let site = Location::caller();
    STATE.with_borrow_mut(|state| {
        state.ordered.extend((order != Ordering::Relaxed).then_some(site));
        if state.weakened == Some(site) { Ordering::Relaxed } else { order }
    })
}

#[track_caller]
pub fn fence(order: Ordering) {
    if STATE.with_borrow(|state| state.atomics.is_empty()) {
        std::sync::atomic::fence(order);
    } else if in_effect(order) != Ordering::Relaxed {
        loom::sync::atomic::fence(order);
    }
}

macro_rules! atomic {
    ($name:ident, $value:ty, $($change:ident),*) => {
        #[repr(transparent)]
        #[derive(Debug, Default)]
        pub struct $name(std::sync::atomic::$name);

        impl $name {
            /// Gives it a shadow. Call this once it no longer moves, and before the model's threads start.
            pub fn shadow(&self) {
                let shadow = Rc::new(u64::from(self.0.load(Ordering::Relaxed)).into());
                STATE.with_borrow_mut(|state| state.atomics.insert(self.0.as_ptr().addr(), shadow));
            }

            fn find(&self) -> Option<Rc<loom::sync::atomic::AtomicU64>> {
                STATE.with_borrow(|state| state.atomics.get(&self.0.as_ptr().addr()).cloned())
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $value {
                let Some(shadow) = self.find() else { return self.0.load(order) };
                shadow.load(in_effect(order)) as $value
            }

            #[track_caller]
            pub fn store(&self, value: $value, order: Ordering) {
                let Some(shadow) = self.find() else { return self.0.store(value, order) };
                shadow.store(value.into(), in_effect(order));
            }

            $(
                #[track_caller]
                pub fn $change(&self, value: $value, order: Ordering) -> $value {
                    let Some(shadow) = self.find() else { return self.0.$change(value, order) };
                    shadow.$change(value.into(), in_effect(order)) as $value
                }
            )*
        }
    };
}

atomic!(AtomicU32, u32, swap);
atomic!(AtomicU64, u64, fetch_add, fetch_sub);

/// Waits, in a model, until `condition` holds.
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        loom::thread::yield_now();
    }
}
