//! Plugins that no longer fit their image or their dependencies, and building them again.

use std::collections::BTreeMap;

use anyhow::Result;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::Name;
use rigboot_formats::plugin::BuiltPlugin;
use rigboot_plugins::fit;

use super::import;
use crate::BuildContext;

/// Finds the stale plugins, each with the reason.
pub fn find(artifacts: &Artifacts) -> Result<BTreeMap<Name, String>> {
    let all = artifacts.plugins()?;
    let why = |built: &BuiltPlugin| {
        let check = artifacts.image(&built.origin.image).and_then(|image| {
            let target = fit::Target::new(artifacts, &image);
            built.all().try_for_each(|plugin| {
                target.admit(plugin)?.info.check_fit(&image, all.iter().flat_map(BuiltPlugin::all))
            })
        });
        Some((built.name().clone(), check.err()?.to_string()))
    };
    Ok(all.iter().filter_map(why).collect())
}

/// Builds each stale plugin after its dependencies, and goes on past a failure.
pub async fn rebuild(context: &BuildContext) -> Result<Vec<(Name, Result<BuiltPlugin>)>> {
    let mut outcomes: Vec<(Name, Result<BuiltPlugin>)> = Vec::new();
    loop {
        // A new build of one plugin may make its dependents stale in turn.
        let stale = find(&context.artifacts)?;
        let mut due = context.artifacts.plugins()?;
        due.retain(|built| {
            stale.contains_key(built.name())
                && outcomes.iter().all(|(done, _)| done != built.name())
        });
        let waits = |built: &&BuiltPlugin| {
            due.iter().flat_map(BuiltPlugin::all).any(|other| {
                built.plugin.info.depends.contains(&other.info.name)
                    || built.plugin.info.needs.plugins.contains_key(&other.info.name)
            })
        };
        let Some(next) = due.iter().find(|built| !waits(built)).or(due.first()) else {
            return Ok(outcomes);
        };
        context.say(format!("rebuilding plugin {}", next.name()));
        let origin = next.origin.clone();
        let outcome = if origin.imported {
            import::one(context, origin)
        } else {
            super::build(context, origin).await
        };
        outcomes.push((next.name().clone(), outcome));
    }
}
