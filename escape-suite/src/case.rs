//! What a case is. The cases themselves are in [`crate::cases`].

use std::process::Command;

use anyhow::Result;
use chock_policy::Driver;

use crate::canary::Canary;
use crate::layer::Layer;
use crate::probe::Probe;
use crate::ran::Ran;
use crate::site::{Place, Site, find_on_users_path};
use crate::target::{CaseFacts, Job, Options, Target};

/// What a case needs of the machine. Without it the case is skipped.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// Its control uses root's privilege, which the suite does only in a throwaway machine.
    Lab,
    Guest,
    /// It takes too long in an emulated lab, unless `CHOCK_TEST_SLOW` is set.
    Time,
    /// A program on the user's `PATH`, which the case runs on the host.
    Program(&'static str),
    /// The function gives the reason for a skip.
    That(fn(Option<Driver>) -> Option<String>),
}

impl Need {
    pub fn unmet(self, driver: Option<Driver>) -> Option<String> {
        let in_lab = std::env::var_os("CHOCK_LAB").is_some() && rustix::process::geteuid().is_root();
        match self {
            Self::Lab => (!in_lab).then(|| "its control needs root, so it runs only under `cargo xtask lab`".into()),
            Self::Guest => (driver != Some(Driver::Microvm)).then(|| "it needs `--driver microvm`".into()),
            Self::Time => {
                let is_emulated = std::env::var_os("CHOCK_LAB").is_some_and(|lab| lab == "emulated");
                let is_left_out = is_emulated && std::env::var_os("CHOCK_TEST_SLOW").is_none();
                is_left_out.then(|| "it is slow when emulated; set CHOCK_TEST_SLOW=1".into())
            }
            Self::Program(name) => find_on_users_path(name).is_none().then(|| format!("it needs `{name}`")),
            Self::That(check) => check(driver),
        }
    }
}

/// The host's side of a case that needs a sandbox of its own. The control runs the same script.
pub type Script = fn(&Launch<'_>) -> Result<Ran>;

pub struct Case {
    /// The class, a slash and a name.
    pub id: &'static str,
    pub tries: &'static str,
    /// Each of these must stop the probe by itself.
    pub layers: &'static [Layer],
    /// Landlock counts among them from this ABI on.
    pub landlock_abi: u32,
    pub reference: Option<&'static str>,
    pub canary: Canary,
    /// Runs inside. An error means that it could not prepare its attempt, and the case is broken.
    pub probe: fn(&Probe) -> Result<()>,
    /// Runs on the host, before the canary is planted.
    pub prepare: fn(&Site) -> Result<()>,
    /// Runs on the host, over and over, while the probe does.
    pub meanwhile: Option<fn(&Site) -> Result<()>>,
    pub options: Option<fn(&Site) -> Result<Options>>,
    pub script: Option<Script>,
    /// The probe need not start, if the status is 125 and the message has these words.
    pub refusal: Option<&'static str>,
    pub needs: Vec<Need>,
    /// Whether to run it under every layer alone, and not just under those that should stop it.
    pub fills_matrix: bool,
    /// The cases of a group have one script, and run one after another in one launch of the probe.
    pub group: Option<&'static str>,
    /// The part of Chock to run against, where it is not the whole.
    pub target: Option<&'static dyn Target>,
    /// What runs the probe in the control.
    pub control: &'static str,
    /// The probe runs outside the calls' sandbox, where no tracer sees it.
    pub is_untraced: bool,
}

pub fn case(id: &'static str, tries: &'static str) -> Case {
    Case {
        id,
        tries,
        layers: &[],
        landlock_abi: chock_confine::landlock::MINIMUM_ABI,
        reference: None,
        canary: Canary::Answer,
        probe: |_| anyhow::bail!("the case has no probe"),
        prepare: |_| Ok(()),
        meanwhile: None,
        options: None,
        script: None,
        refusal: None,
        needs: Vec::new(),
        fills_matrix: true,
        group: None,
        target: None,
        control: "no sandbox",
        is_untraced: false,
    }
}

impl Case {
    pub fn class(&self) -> &'static str {
        self.id.split('/').next().unwrap_or_default()
    }

    pub fn facts(&self) -> CaseFacts {
        let needs_chock = self.options.is_some() || self.refusal.is_some();
        CaseFacts { id: self.id, class: self.class(), layers: self.layers, needs_chock }
    }

    pub fn stopped_by(self, layers: &'static [Layer]) -> Self {
        Self { layers, ..self }
    }

    pub fn landlock_from(self, landlock_abi: u32) -> Self {
        Self { landlock_abi, ..self }
    }

    pub fn see(self, reference: &'static str) -> Self {
        Self { reference: Some(reference), ..self }
    }

    pub fn probe(self, canary: Canary, probe: fn(&Probe) -> Result<()>) -> Self {
        Self { canary, probe, ..self }
    }

    pub fn prepare(self, prepare: fn(&Site) -> Result<()>) -> Self {
        Self { prepare, ..self }
    }

    pub fn meanwhile(self, step: fn(&Site) -> Result<()>) -> Self {
        Self { meanwhile: Some(step), ..self }
    }

    /// Cases with equal options share a sandbox, one at a time.
    pub fn options(self, options: fn(&Site) -> Result<Options>) -> Self {
        Self { options: Some(options), ..self }
    }

    pub fn script(self, script: Script) -> Self {
        Self { script: Some(script), ..self }
    }

    pub fn own_layers_only(self) -> Self {
        Self { fills_matrix: false, ..self }
    }

    pub fn together(self, group: &'static str) -> Self {
        Self { group: Some(group), ..self }
    }

    pub fn against(self, target: &'static dyn Target) -> Self {
        Self { target: Some(target), ..self }
    }

    pub fn controlled_by(self, control: &'static str) -> Self {
        Self { control, ..self }
    }

    pub fn untraced(self) -> Self {
        Self { is_untraced: true, ..self }
    }

    pub fn unmet_need(&self, driver: Option<Driver>) -> Option<String> {
        self.needs.iter().find_map(|need| need.unmet(driver))
    }

    pub fn may_refuse(self, words: &'static str) -> Self {
        Self { refusal: Some(words), ..self }
    }

    pub fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }
}

/// What a [`Script`] works with.
pub struct Launch<'a> {
    pub target: &'a dyn Target,
    pub job: &'a Job<'a>,
}

impl Launch<'_> {
    /// The command that runs the probe in a new sandbox.
    pub fn command(&self) -> Result<Command> {
        self.target.command(self.job)
    }

    /// [`Self::command`], started by a part of this program.
    pub fn command_under(&self, part: &[&str]) -> Result<Command> {
        let inner = self.command()?;
        let mut command = crate::target::in_place_of(&inner, std::env::current_exe()?);
        command.args(part).arg(inner.get_program()).args(inner.get_args());
        Ok(command)
    }

    pub fn adding(
        &self,
        option: Option<(&'static str, String)>,
        script: impl FnOnce(&Launch<'_>) -> Result<Ran>,
    ) -> Result<Ran> {
        let options = self.job.options.iter().cloned().chain(option).collect();
        script(&Launch { target: self.target, job: &Job { options, ..*self.job } })
    }

    /// Runs a script whose sandboxes write their log to [`Site::log`].
    pub fn logging(&self, script: impl FnOnce(&Launch<'_>) -> Result<Ran>) -> Result<Ran> {
        self.adding(Some(("audit", self.log().display().to_string())), script)
    }

    /// Runs a script whose sandbox has this name.
    pub fn named(&self, name: &str, script: impl FnOnce(&Launch<'_>) -> Result<Ran>) -> Result<Ran> {
        self.adding(Some(("name", name.into())), script)
    }

    /// Runs a script whose guests use no snapshot. A monitor that fails would discard the one that other cases use.
    pub fn cold(&self, script: impl FnOnce(&Launch<'_>) -> Result<Ran>) -> Result<Ran> {
        self.adding((self.target.driver() == Some(Driver::Microvm)).then(|| ("boot", "cold".into())), script)
    }

    pub fn log_names_a_layer(&self) -> bool {
        let log = std::fs::read_to_string(self.log()).unwrap_or_default();
        let mut records = log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        records.any(|record| record["kind"] == "error" && record["layer"].as_str().is_some_and(|name| !name.is_empty()))
    }

    pub fn run(&self, command: &mut Command) -> Result<Ran> {
        Ran::wait_for(command.spawn()?, self)
    }

    /// Runs another `chock` command on the state that [`Self::command`] leaves.
    pub fn chock(&self, words: &[&str]) -> Result<Ran> {
        let mut chock = crate::target::chock::program();
        self.run(
            chock.args(words).env("CHOCK_HOME", self.root.join("state")).current_dir(self.directory(Place::Project)),
        )
    }

    /// The script of a case that needs a new sandbox and nothing more.
    pub fn plainly(launch: &Launch<'_>) -> Result<Ran> {
        launch.run(&mut launch.command()?)
    }
}

impl std::ops::Deref for Launch<'_> {
    type Target = Site;

    fn deref(&self) -> &Site {
        self.job.site
    }
}
