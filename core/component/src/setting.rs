//! Settings: declared once by their owner, checked by the core, read back by declaration.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::{MemoryType, MemoryTypes};

/// What a setting's value may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingType {
    /// Any text.
    Text,
    /// Yes or no. Read with [`Settings::flag`].
    Flag,
    /// A whole number within bounds, or `auto`. Read with [`Settings::number`].
    #[allow(missing_docs)]
    Number { min: u64, max: u64 },
    /// A size such as `64K` within bounds, or `auto`. Read with [`Settings::number`].
    #[allow(missing_docs)]
    Bytes { min: u64, max: u64 },
    /// One of these words.
    Choice(&'static [&'static str]),
    /// Numbers within bounds, or `auto`, by size and memory type: `0-16k:host:8,4`. Read with
    /// [`Settings::ranged`].
    #[allow(missing_docs)]
    Ranged { min: u64, max: u64 },
    /// `auto`, `n`, or items such as `thresh=256k:pdepth=2:ordered`. Read with [`Settings::pipeline`].
    Pipeline,
}

/// One setting of a component.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The name after the component's prefix: `IFACE` for `UCC_TL_TCP_IFACE`.
    pub name: &'static str,
    /// What it accepts.
    pub value_type: SettingType,
    /// The default in canonical form: `y` or `n`, a decimal number or `auto`, or the text.
    pub default: &'static str,
    /// A sentence for the manual.
    pub help: &'static str,
    /// Whether it changes selection or the messages, and so must be equal on all ranks.
    pub shared: bool,
    /// Whether `name` is the whole name of another library's environment variable.
    pub foreign: bool,
}

impl Setting {
    /// A setting that may differ between ranks.
    pub const fn new(
        name: &'static str,
        value_type: SettingType,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        Self { name, value_type, default, help, shared: false, foreign: false }
    }

    /// The same setting, which must be equal on all ranks. Any setting that `offers` reads is one.
    pub const fn shared(self) -> Self {
        Self { shared: true, ..self }
    }

    /// The same setting, read only from the environment variable that has exactly its name, such
    /// as `NCCL_SOCKET_IFNAME`.
    pub const fn foreign(self) -> Self {
        Self { foreign: true, ..self }
    }
}

/// The value of a [`SettingType::Ranged`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranged {
    ranges: Vec<(RangeInclusive<usize>, MemoryTypes, Option<u64>)>,
    otherwise: Option<u64>,
}

impl Ranged {
    /// The number of the first range that holds such a call, else the bare one. `None` is `auto`.
    pub fn get(&self, bytes: usize, memory: MemoryType) -> Option<u64> {
        let holder =
            self.ranges.iter().find(|(sizes, types, _)| sizes.contains(&bytes) && types.contains(memory));
        holder.map_or(self.otherwise, |range| range.2)
    }
}

/// The value of a [`SettingType::Pipeline`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pipeline {
    /// The component decides.
    Auto,
    /// A call is never split.
    Off,
    /// A call is split as the user says.
    On(Fragments),
}

/// How to split a call. An item that the user left out is `None`, and the component decides it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fragments {
    /// `thresh`: only calls of more bytes than this are split.
    pub threshold: Option<usize>,
    /// `fragsize`: the most bytes in a fragment, at least 1.
    pub size: Option<usize>,
    /// `nfrags`: the fewest fragments, at least 1.
    pub count: Option<usize>,
    /// `pdepth`: the most fragments in flight, from 1 to 4.
    pub depth: Option<usize>,
    /// How fragments in flight follow one another.
    pub order: Option<FragmentOrder>,
}

/// How the fragments of a [`Pipeline`] follow one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum FragmentOrder {
    /// They are independent.
    Parallel,
    /// A stage starts on a fragment once it has started on the one before.
    Ordered,
    /// A stage starts on a fragment once it has finished the one before.
    Sequential,
}

/// The values that the user gave one component's settings, valid and in canonical form.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    /// The value as text.
    pub fn text(&self, setting: &Setting) -> &str {
        self.0.get(setting.name).map_or(setting.default, String::as_str)
    }

    /// The value of a [`SettingType::Flag`].
    pub fn flag(&self, setting: &Setting) -> bool {
        self.text(setting) == "y"
    }

    /// The value of a [`SettingType::Number`] or [`SettingType::Bytes`], or `None` for `auto`.
    pub fn number(&self, setting: &Setting) -> Option<u64> {
        self.text(setting).parse().ok()
    }

    /// The value of a [`SettingType::Ranged`]. It allocates, so read it once for each team.
    pub fn ranged(&self, setting: &Setting) -> Ranged {
        let mut ranged = Ranged::default();
        for item in self.text(setting).split(',') {
            // A canonical item is a bare value, or has all of `lo-hi:memory:value`.
            let [low, high, memory, value] = item.split(['-', ':']).collect::<Vec<_>>()[..] else {
                ranged.otherwise = item.parse().ok();
                continue;
            };
            let sizes = low.parse().unwrap_or(usize::MAX)..=high.parse().unwrap_or(usize::MAX);
            let types = memory.split('^').filter_map(|name| name.parse().ok()).collect();
            ranged.ranges.push((sizes, types, value.parse().ok()));
        }
        ranged
    }

    /// The value of a [`SettingType::Pipeline`].
    pub fn pipeline(&self, setting: &Setting) -> Pipeline {
        let items = match self.text(setting) {
            "auto" => return Pipeline::Auto,
            "n" => return Pipeline::Off,
            text => text.split(':'),
        };
        let number = |key| items.clone().find_map(|item| item.strip_prefix(key)?.parse().ok());
        Pipeline::On(Fragments {
            threshold: number("thresh="),
            size: number("fragsize="),
            count: number("nfrags="),
            depth: number("pdepth="),
            order: items.clone().find_map(|item| item.parse().ok()),
        })
    }

    /// Whether the user gave a value.
    pub fn is_given(&self, setting: &Setting) -> bool {
        self.0.contains_key(setting.name)
    }

    /// The names and values that were given.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

impl FromIterator<(String, String)> for Settings {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}
