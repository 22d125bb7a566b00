//! Has the renderer fill in templates, and starts it again after a template has killed it.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::renderer::{MAX_MEMORY_MB, MAX_SECONDS, Request};

/// After this many deaths a template is not tried again, or a fleet's boots would wait on them.
const MAX_DEATHS: u32 = 3;

pub struct Template {
    /// This is the path of its source.
    pub name: String,
    pub source: String,
}

/// The template of this name has killed the renderer.
#[derive(Debug)]
pub struct Runaway(pub String);

impl fmt::Display for Runaway {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{}: it nests too deep, or takes over {MAX_SECONDS} s or {MAX_MEMORY_MB} MB; look for a value that holds itself or grows in a loop",
            self.0
        )
    }
}

impl std::error::Error for Runaway {}

struct Renderer {
    socket: BufReader<UnixStream>,
    process: Option<Child>,
    compiled: HashSet<String>,
}

impl Renderer {
    fn start() -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let process = spawn(theirs).context("cannot start the renderer of templates")?;
        Ok(Self { socket: BufReader::new(ours), process, compiled: HashSet::new() })
    }

    fn has_ended(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| !matches!(process.try_wait(), Ok(None)))
    }

    /// Returns `None` if the renderer dies.
    fn ask(
        &mut self,
        template: &Template,
        context: Option<&serde_json::Value>,
    ) -> Option<Result<String, String>> {
        let source = self.compiled.insert(template.name.clone()).then_some(&template.source);
        let request = serde_json::to_string(&Request { name: &template.name, source, context });
        self.socket.get_mut().write_all((request.ok()? + "\n").as_bytes()).ok()?;
        let mut reply = String::new();
        self.socket.read_line(&mut reply).ok()?;
        serde_json::from_str(&reply).ok()
    }
}

impl Drop for Renderer {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

#[cfg(not(test))]
fn spawn(socket: UnixStream) -> std::io::Result<Option<Child>> {
    use std::os::fd::OwnedFd;
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    // This path is the running program even after an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("rigboot").arg(super::renderer::RENDERER_ARGUMENT).stderr(Stdio::null());
    command.stdin(OwnedFd::from(socket.try_clone()?)).stdout(OwnedFd::from(socket));
    command.spawn().map(Some)
}

/// This crate's test program is not `rigboot`, so a thread stands in for the process.
#[cfg(test)]
fn spawn(socket: UnixStream) -> std::io::Result<Option<Child>> {
    std::thread::spawn(move || {
        super::renderer::answer(BufReader::new(&socket), &socket, || Ok(()))
    });
    Ok(None)
}

/// The renderer starts with the first template, and ends with its configuration.
#[derive(Default)]
pub struct Templates(Mutex<(Option<Renderer>, HashMap<String, u32>)>);

impl Templates {
    /// Without a context, this only checks the template's syntax.
    pub fn fill(&self, template: &Template, context: Option<&serde_json::Value>) -> Result<String> {
        let (renderer, deaths) = &mut *self.0.lock();
        if deaths.get(&template.name).is_none_or(|&count| count < MAX_DEATHS) {
            renderer.take_if(Renderer::has_ended);
            let mut running = renderer.take().map_or_else(Renderer::start, Ok)?;
            if let Some(reply) = running.ask(template, context) {
                *renderer = Some(running);
                return reply.map_err(anyhow::Error::msg);
            }
            *deaths.entry(template.name.clone()).or_default() += 1;
        }
        Err(Runaway(template.name.clone()).into())
    }
}
