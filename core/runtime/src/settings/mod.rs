//! UCC's settings: where they come from, which one wins, and what is wrong with them.

mod assignment;
mod check;
pub mod core;
mod describe;
mod file;
mod machine;
mod modify;
mod names;
mod owner;
mod section;
pub(crate) mod spelling;
mod stock;
pub(crate) mod tune;
mod tuner;
mod value;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tutti_component::{Kind, Setting, Settings, TeamShape};

pub use self::assignment::Origin;
use self::assignment::{Assignment, Source};
pub use self::core::Level;
use self::core::{CLS, COLL_TRACE, CONFIG_FILE, LOG_LEVEL, MODULES, PLUGIN_PATH, TLS, TUNE, USE_TUNING};
pub use self::describe::{Detail, Listed, Scope};
pub use self::machine::install_prefix;
pub(crate) use self::machine::own_file;
use self::names::NameList;
use self::owner::Owner;
pub use self::tuner::Tuner;
pub use self::value::parse_size;
use crate::registry::{self, Entry};
use crate::select;

/// A snapshot of the environment and `ucc.conf` under a client's prefix.
#[derive(Clone)]
pub struct Config {
    prefix: Option<String>,
    /// Every `UCC_` variable from every source, in the order read.
    assignments: Arc<Vec<Assignment>>,
    /// The rest of the environment, because a component may declare any variable as foreign.
    foreign: Arc<BTreeMap<String, String>>,
    /// What was wrong with the file before any value in it was looked at.
    file_problems: Vec<String>,
    /// The tuner file, read once and only by those who need it.
    tuner: Arc<OnceLock<Option<Tuner>>>,
}

impl Config {
    /// Reads the process's environment and the file that `UCC_CONFIG_FILE` leads to.
    pub fn read(prefix: Option<&str>) -> Self {
        registry::note_prefix(prefix);
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self::from_environment(prefix, variables).with_file(|| {
            let home = std::env::var_os("HOME").filter(|home| !home.is_empty());
            let own = home.map(|home| PathBuf::from(home).join("ucc.conf")).filter(|path| path.exists());
            own.or_else(|| Some(install_prefix()?.join("share/ucc.conf")).filter(|path| path.exists()))
        })
    }

    /// Takes `variables` for the whole environment, and reads a file only if they name one.
    pub fn from_vars(prefix: Option<&str>, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        Self::from_environment(prefix, variables).with_file(|| None)
    }

    fn from_environment(prefix: Option<&str>, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let prefix = prefix.map(|prefix| prefix.trim_end_matches('_')).filter(|prefix| !prefix.is_empty());
        let mut foreign: BTreeMap<_, _> = variables.into_iter().collect();
        let mut assignments = Vec::new();
        foreign.retain(|name, value| {
            let ours = Assignment::new(prefix, name, value, Source::Environment);
            ours.map(|assignment| assignments.push(assignment)).is_none()
        });
        Self {
            prefix: prefix.map(str::to_owned),
            assignments: Arc::new(assignments),
            foreign: Arc::new(foreign),
            file_problems: Vec::new(),
            tuner: Arc::default(),
        }
    }

    fn with_file(mut self, default: impl FnOnce() -> Option<PathBuf>) -> Self {
        let path = match self.value(&Owner::CORE, &CONFIG_FILE, None).as_deref() {
            Some("") => None,
            None | Some("auto") => default(),
            Some(path) => Some(path.into()),
        };
        if let Some(path) = path {
            let file = file::read(&path, self.prefix());
            Arc::make_mut(&mut self.assignments).extend(file.assignments);
            self.file_problems = file.problems;
        }
        self
    }

    /// The client's prefix, without its underscore.
    pub fn prefix(&self) -> Option<&str> {
        self.prefix.as_deref()
    }

    /// The values of the settings in [`core`].
    pub fn core(&self) -> Settings {
        self.values(&Owner::CORE, None)
    }

    /// The values of a component's settings, without the file's sections.
    pub fn settings(&self, entry: &Entry) -> Settings {
        self.values(&Owner::of(entry), None)
    }

    /// The values of a component's settings, with the sections that hold for such a team, and the
    /// paces that the tuner file gives it there.
    pub fn settings_for(&self, entry: &Entry, shape: &TeamShape) -> Settings {
        let values = self.values(&Owner::of(entry), Some(shape));
        match self.tuner().and_then(|tuner| select::paces(tuner, shape, entry)) {
            Some(paces) => {
                values.iter().map(|(name, value)| (name.into(), value.into())).chain([paces]).collect()
            }
            None => values,
        }
    }

    /// Whether the user lets this component be opened.
    pub fn enabled(&self, entry: &Entry) -> bool {
        self.exclusion(entry).is_none()
    }

    /// The variable that keeps this component from being opened, if one does.
    pub fn exclusion(&self, entry: &Entry) -> Option<Origin> {
        if matches!(entry.kind(), Kind::Mc | Kind::Ec) {
            return None;
        }
        match self.list_for(entry) {
            Some((given, list)) if !list.allows(entry.kind(), entry.manifest.name) => Some(given.origin()),
            _ => {
                let (tune, _) = self.winner(&Owner::of(entry), &TUNE, None)?;
                (tune.value == "0").then(|| tune.origin())
            }
        }
    }

    /// Whether the user named this component in its list or a tuner file, tuned it or gave one of its own settings.
    pub fn is_requested(&self, entry: &Entry) -> bool {
        let owner = Owner::of(entry);
        let is_given = |setting: &Setting| {
            self.ranked(&owner, setting).iter().any(|given| given.key().starts_with(&*owner.prefix))
        };
        self.list_for(entry).is_some_and(|(_, list)| list.requests(entry.kind(), entry.manifest.name))
            || owner.own_settings().chain([&TUNE]).any(is_given)
            || self.tuner().is_some_and(|tuner| tuner.file.rows.iter().any(|row| select::names(row, entry)))
    }

    /// The `UCC_CLS` or `UCC_TLS` that holds for this component.
    fn list_for(&self, entry: &Entry) -> Option<(&Assignment, NameList)> {
        let lists = match entry.kind() {
            Kind::Cl => self.ranked(&Owner::CORE, &CLS),
            Kind::Tl => self.ranked(&Owner::named("CL_BASIC_"), &TLS),
            Kind::Mc | Kind::Ec => return None,
        };
        lists.into_iter().filter(|given| given.holds_for(None)).find_map(|given| {
            let list = NameList::parse(&given.value).ok()?;
            list.check(entry.kind(), registry::components().iter().chain([entry])).ok()?;
            Some((given, list))
        })
    }

    /// Whether `UCC_MODULES` lets a plugin load. It does not touch the registry.
    pub fn module_allowed(&self, kind: Kind, name: &str) -> bool {
        let list = self.value(&Owner::CORE, &MODULES, None);
        list.and_then(|list| NameList::parse(&list).ok()).is_none_or(|list| list.allows(kind, name))
    }

    /// The directories of `UCC_PLUGIN_PATH`. It does not touch the registry.
    pub fn plugin_path(&self) -> Vec<PathBuf> {
        let path = self.value(&Owner::CORE, &PLUGIN_PATH, None).unwrap_or_default();
        path.split(':').filter(|directory| !directory.is_empty()).map(PathBuf::from).collect()
    }

    /// How much to log about each collective.
    pub fn coll_trace(&self) -> Level {
        Level::named(self.value(&Owner::CORE, &COLL_TRACE, None).as_deref().unwrap_or(COLL_TRACE.default))
    }

    /// The log level of the component whose variables start with `UCC_` and `owner`.
    pub(crate) fn log_level(&self, owner: &str) -> Level {
        Level::named(
            self.value(&Owner::named(owner), &LOG_LEVEL, None).as_deref().unwrap_or(LOG_LEVEL.default),
        )
    }

    /// The highest log level of the core and of any component, registered or not.
    pub(crate) fn highest_log_level(&self) -> Level {
        let owners = self.assignments.iter().filter_map(|given| given.key().strip_suffix(LOG_LEVEL.name));
        owners.map(|owner| self.log_level(owner)).fold(self.log_level(""), Level::max)
    }

    /// The rules that steer a component on such a team, and the variable that holds them.
    pub(crate) fn rules(&self, entry: &Entry, shape: &TeamShape) -> Option<(Origin, Vec<tune::Rule>)> {
        let owner = Owner::of(entry);
        let (given, _) = self.winner(&owner, &TUNE, Some(shape))?;
        let mut rules = owner.rules(given).ok()?;
        rules.retain(|rule| rule.team_sizes.iter().any(|sizes| sizes.contains(&shape.size)));
        Some((given.origin(), rules))
    }

    /// The variable that keeps a component off a team this small, if one does.
    pub(crate) fn size_exclusion(&self, entry: &Entry, shape: &TeamShape) -> Option<Origin> {
        let (given, least) = self.winner(&Owner::of(entry), &core::MIN_TEAM_SIZE, Some(shape))?;
        least.parse().is_ok_and(|least: u32| shape.size < least).then(|| given.origin())
    }

    /// Everything that must be equal on all ranks, as canonical variables and values. A variable
    /// that is missing has its default.
    pub fn tuning(&self) -> Vec<(String, String)> {
        self.tuning_of(registry::components().iter().filter(|entry| self.enabled(entry)))
    }

    /// [`Self::tuning`] of the core and these components, such as those that all ranks have.
    pub fn tuning_of<'a>(&self, entries: impl IntoIterator<Item = &'a Entry>) -> Vec<(String, String)> {
        let mut pairs = Vec::from_iter(self.tuner().and_then(Tuner::agreement));
        for owner in Owner::all(entries) {
            for setting in owner.settings().filter(|setting| setting.shared) {
                let otherwise = self.value(&owner, setting, None).unwrap_or_else(|| setting.default.into());
                let mut cases = self.section_cases(&owner, setting);
                if otherwise != setting.default {
                    cases.push(otherwise);
                }
                if !cases.is_empty() {
                    pairs.push((owner.variable(setting), cases.join(" else ")));
                }
            }
        }
        pairs.sort();
        pairs
    }

    /// The sections that can decide a setting on this machine, best first, each with its value.
    fn section_cases(&self, owner: &Owner<'_>, setting: &Setting) -> Vec<String> {
        let uses_sections = self.uses_sections(owner);
        let valid = self.valid(owner, setting, |_| true);
        let sections = valid.map_while(|(given, value)| Some((given.section()?, value)));
        let possible = sections.filter(|(section, _)| uses_sections && section.can_hold());
        possible.map(|(section, value)| format!("{section} {value}")).collect()
    }

    fn values(&self, owner: &Owner<'_>, shape: Option<&TeamShape>) -> Settings {
        let given = |setting: &Setting| Some((setting.name.to_owned(), self.value(owner, setting, shape)?));
        owner.own_settings().filter_map(given).collect()
    }

    /// The canonical value that the user gave a setting.
    fn value(&self, owner: &Owner<'_>, setting: &Setting, shape: Option<&TeamShape>) -> Option<String> {
        if setting.foreign {
            let text = self.foreign.get(setting.name)?.trim();
            return value::canonical(setting.value_type, text).ok().filter(|value| !value.is_empty());
        }
        self.winner(owner, setting, shape).map(|(_, value)| value)
    }

    fn winner(
        &self,
        owner: &Owner<'_>,
        setting: &Setting,
        shape: Option<&TeamShape>,
    ) -> Option<(&Assignment, String)> {
        let applies = |given: &Assignment| {
            given.holds_for(shape) && (given.section().is_none() || self.uses_sections(owner))
        };
        self.valid(owner, setting, applies).next()
    }

    fn uses_sections(&self, owner: &Owner<'_>) -> bool {
        self.value(owner, &USE_TUNING, None).is_none_or(|flag| flag == "y")
    }

    /// The well-formed assignments to a setting that apply, best first, with canonical values.
    fn valid(
        &self,
        owner: &Owner<'_>,
        setting: &Setting,
        applies: impl Fn(&Assignment) -> bool,
    ) -> impl Iterator<Item = (&Assignment, String)> {
        let ranked = self.ranked(owner, setting).into_iter().filter(move |given| applies(given));
        ranked.filter_map(move |given| Some((given, owner.canonical(setting, given).ok()?)))
    }

    /// Every assignment to a setting, best first.
    fn ranked(&self, owner: &Owner<'_>, setting: &Setting) -> Vec<&Assignment> {
        let latest_first = self.assignments.iter().rev();
        let mut found: Vec<_> = latest_first
            .filter(|given| owner.is_named_by(setting, given) && !given.is_blank(setting))
            .collect();
        found.sort_by_key(|given| std::cmp::Reverse(given.precedence(setting)));
        found
    }
}
