//! Settings: declared once by their owner, checked by the core, read back by declaration.

use std::collections::BTreeMap;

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
