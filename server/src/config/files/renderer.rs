//! The process that fills in templates for the head.
//!
//! A template can overflow the stack or fill the memory, and no Rust program survives either. So
//! the head leaves templates to a child, which it can start again.

use std::io::{BufRead, Write};

use anyhow::{Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit};
use serde::{Deserialize, Serialize};

use super::MAX_BYTES;

/// With this argument, `rigboot` calls [`render_templates`].
pub const RENDERER_ARGUMENT: &str = "render-templates";
pub const MAX_SECONDS: u64 = 5;
pub const MAX_MEMORY_MB: u64 = 500;
/// The parser goes one level deeper for each `elif`, and a site may have one for each node.
const STACK_BYTES: usize = 128 << 20;
const MAX_STEPS: u64 = 100_000;

/// One line of JSON. The answer is one line with a `Result<String, String>`.
#[derive(Serialize, Deserialize)]
pub struct Request<Text, Context> {
    pub name: Text,
    /// The source is sent once.
    pub source: Option<Text>,
    /// Without a context, the template is only compiled.
    pub context: Option<Context>,
}

/// Answers the requests on the standard input until that ends.
pub fn render_templates() -> Result<()> {
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    limit(Resource::RLIMIT_DATA, MAX_MEMORY_MB * 1_000_000)?;
    let allow_more_time = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF)?;
        let used = (usage.user_time() + usage.system_time()).tv_sec().unsigned_abs();
        limit(Resource::RLIMIT_CPU, used + 1 + MAX_SECONDS)
    };
    let work = move || answer(std::io::stdin().lock(), std::io::stdout().lock(), allow_more_time);
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work)?;
    thread.join().map_err(|_| anyhow!("a template has stopped the renderer"))?
}

fn limit(resource: Resource, most: u64) -> Result<()> {
    let (_, hard) = getrlimit(resource)?;
    Ok(setrlimit(resource, most.min(hard), hard)?)
}

pub fn answer(
    requests: impl BufRead,
    mut replies: impl Write,
    before_each: impl Fn() -> Result<()>,
) -> Result<()> {
    let mut templates = Environment::new();
    templates.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build()?);
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    templates.set_auto_escape_callback(|_| AutoEscape::None);
    templates.set_fuel(Some(MAX_STEPS));
    for request in requests.lines() {
        before_each()?;
        let request: Request<String, serde_json::Value> = serde_json::from_str(&request?)?;
        let name = request.name.clone();
        let reply = match fill(&mut templates, request) {
            Ok(text) if text.len() > MAX_BYTES => {
                Err(format!("{name}: it makes over {MAX_BYTES} bytes"))
            }
            outcome => outcome.map_err(|error| explain(&name, &error)),
        };
        replies.write_all((serde_json::to_string(&reply)? + "\n").as_bytes())?;
        replies.flush()?;
    }
    Ok(())
}

fn fill(
    templates: &mut Environment<'static>,
    Request { name, source, context }: Request<String, serde_json::Value>,
) -> Result<String, minijinja::Error> {
    if let Some(source) = source {
        templates.add_template_owned(name.clone(), source)?;
    }
    match context {
        Some(context) => templates.get_template(&name)?.render(minijinja::value::Serde(context)),
        None => Ok(String::new()),
    }
}

fn explain(name: &str, error: &minijinja::Error) -> String {
    let line = error.line().unwrap_or(1);
    let remedy = match error.kind() {
        minijinja::ErrorKind::UndefinedError => {
            "; templates know node, mac, group, address and env.NAME"
        }
        _ => "",
    };
    let detail = error.detail().map(|detail| format!(": {detail:.300}")).unwrap_or_default();
    format!("{name}:{line}: {}{detail}{remedy}", error.kind())
}
