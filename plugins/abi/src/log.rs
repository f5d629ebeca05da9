//! A plugin has its own copy of `tracing`, whose events go to the core's.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::{Mutex, OnceLock, PoisonError};

use tracing_core::field::{Field, FieldSet, Value, Visit};
use tracing_core::{Callsite, Dispatch, Event, Interest, Kind, Level, LevelFilter, Metadata, Subscriber};
use tracing_core::{callsite, dispatcher, identify_callsite, span};

use crate::table::Text;
use crate::{host, raw};

/// In the header's order.
pub const LEVELS: [Level; 5] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];

/// In the core, what stands for all of one source's lines at one level.
struct Site(OnceLock<Metadata<'static>>);

impl Callsite for Site {
    fn set_interest(&self, _: Interest) {}

    fn metadata(&self) -> &Metadata<'_> {
        self.0.wait()
    }
}

/// The description of such a line, if the log wants it.
fn wanted(source: &str, level: u32) -> Option<&'static Metadata<'static>> {
    static SITES: Mutex<BTreeMap<(String, Level), &Metadata>> = Mutex::new(BTreeMap::new());
    let level = *LEVELS.get(level as usize).filter(|&&level| level <= LevelFilter::current())?;
    // The log knows a component by the name of its crate.
    let target = source.split_once('/').map_or(source.into(), |(kind, name)| format!("tutti_{kind}_{name}"));
    let mut sites = SITES.lock().unwrap_or_else(PoisonError::into_inner);
    let metadata = *sites.entry((target, level)).or_insert_with_key(|(target, _)| {
        let site: &'static Site = Box::leak(Box::new(Site(OnceLock::new())));
        let (target, fields) = (target.clone().leak(), FieldSet::new(&["message"], identify_callsite!(site)));
        site.0.get_or_init(|| Metadata::new("plugin", target, level, None, None, None, fields, Kind::EVENT))
    });
    drop(sites);
    dispatcher::get_default(|log| log.enabled(metadata)).then_some(metadata)
}

pub unsafe extern "C" fn is_wanted(source: Text, level: u32) -> u32 {
    // SAFETY: the header asks for a C string.
    let source = unsafe { raw::text(source) };
    host::catch(|| wanted(&source, level).is_some()).unwrap_or(false).into()
}

pub unsafe extern "C" fn write(source: Text, level: u32, message: Text) {
    // SAFETY: the header asks for C strings.
    let (source, message) = unsafe { (raw::text(source), raw::text(message)) };
    _ = host::catch(|| {
        let metadata = wanted(&source, level)?;
        let (fields, message) = (metadata.fields(), format_args!("{message}"));
        let values = [(&fields.field("message")?, Some(&message as &dyn Value))];
        Event::dispatch(metadata, &fields.value_set(&values));
        Some(())
    });
}

/// In a plugin, starts to forward events.
pub fn forward() {
    _ = dispatcher::set_global_default(Dispatch::new(Forwarder));
}

/// In a plugin, asks the core anew what it wants: its log may have started since the plugin did.
pub fn refresh() {
    callsite::rebuild_interest_cache();
}

struct Forwarder;

fn level_number(metadata: &Metadata<'_>) -> u32 {
    LEVELS.iter().take_while(|&level| level != metadata.level()).count() as u32
}

impl Subscriber for Forwarder {
    // `tracing` caches the answer for each call site, so an unwanted event never crosses.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let source = raw::c_string(metadata.target());
        // SAFETY: the source is a C string that outlives the call.
        metadata.is_event() && unsafe { (host::current().logs)(source.as_ptr(), level_number(metadata)) } != 0
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line::default();
        event.record(&mut line);
        let (source, line) = (raw::c_string(event.metadata().target()), raw::c_string(&line.0));
        // SAFETY: both are C strings that outlive the call.
        unsafe { (host::current().log)(source.as_ptr(), level_number(event.metadata()), line.as_ptr()) }
    }

    // No span is ever enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// An event's message, followed by its other fields.
#[derive(Default)]
struct Line(String);

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.0.insert_str(0, &format!("{value:?}")),
            name => _ = write!(self.0, " {name}={value:?}"),
        }
    }
}
