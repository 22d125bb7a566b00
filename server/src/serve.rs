//! Starts the services, and stops when one fails or a signal arrives.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rigboot_delivery::store::Artifacts;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::config::{self, Overrides};
use crate::keys::Keys;
use crate::logs::{self, Logs, lines};
use crate::releases::Releases;
use crate::rollout::Rollouts;
use crate::secrets::Secrets;
use crate::store::{self, Store};
use crate::{
    Head, api, boot, dhcp, doctor, fleet, http, jobs, overview, power, rollout, tftp, web, webhook,
};

pub async fn serve(data: &Path, overrides: Overrides) -> Result<()> {
    let mut source = config::Source::new(data, overrides);
    if let Err(error) = source.create_if_missing() {
        warn!("{error:#}");
    }
    let config = source.load_first()?;
    config.require_interface()?;
    config.warnings.iter().for_each(|warning| warn!("{warning}"));

    let state = data.join("state");
    let _lock = claim(&state)?;
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    doctor::limits(&config)
        .into_iter()
        .filter_map(Result::err)
        .for_each(|warning| warn!("{warning}"));
    let probes =
        config.interfaces.iter().map(|interface| doctor::sole_dhcp_server(interface, &config));
    futures_util::future::try_join_all(probes).await?;
    let store = Store::open(&state.join("rigboot.db"))?;
    let head = Arc::new(Head {
        started_ms: crate::unix_ms(),
        source,
        overview: Default::default(),
        secrets: Secrets::load(&store).await?,
        power: Default::default(),
        rollouts: Rollouts::load(&store).await?,
        dhcp: Default::default(),
        artifacts: Artifacts::in_data_dir(data),
        keys: Keys::load_or_create(&state.join("keys"))?,
        releases: Releases::load(&store).await?,
        links: fleet::Links::default(),
        roster: fleet::Roster::load(&store).await?,
        logs: Logs::open(state.join("logs"))?,
        news: Default::default(),
        blobs: Default::default(),
        gates: Default::default(),
        peers: Default::default(),
        jobs: jobs::Jobs::new(data),
        loaders: boot::loaders::Cache::default(),
        ports: config.ports,
        proof_turns: Arc::new(tokio::sync::Semaphore::new(config.proof.concurrency)),
        config: watch::Sender::new(Arc::new(config)),
        config_fault: watch::Sender::new(None),
        store,
    });
    if let Err(error) = head.ensure_first_release().await {
        warn!("no node can boot yet: {error:#}; then run `rigboot release create --promote`");
    }

    let mut services = JoinSet::new();
    let leases = dhcp::Service::load(head.clone()).await?;
    head.dhcp.get_or_init(|| leases.clone());
    for interface in head.config().interfaces.clone() {
        let address = interface.address.addr();
        for port in [dhcproto::v4::SERVER_PORT, dhcp::PROXY_PORT] {
            services.spawn(leases.clone().listen(interface.clone(), port)?);
        }
        services.spawn(
            logs::listen(
                head.clone(),
                (address, head.ports.netconsole),
                "kernel",
                lines::from_netconsole,
            )
            .await?,
        );
        // DHCP cannot name another port, and the host's own syslog may have this one.
        match logs::listen(head.clone(), (address, logs::SYSLOG_PORT), "loader", lines::from_syslog)
            .await
        {
            Ok(service) => drop(services.spawn(service)),
            Err(error) => warn!("{error:#}"),
        }
        services.spawn(tftp::listen(head.clone(), address).await?);
        services.spawn(http::listen((address, head.ports.http), boot::routes(head.clone()), None)?);
        services.spawn(http::listen(
            (address, head.ports.tls),
            fleet::routes(head.clone()),
            Some(head.keys.tls.clone()),
        )?);
        info!("serving {} at {}", interface.name, interface.address);
    }
    head.config().networks.iter().for_each(|network| info!("{network}"));
    services.spawn(store::tidy_hourly(head.store.clone()));
    services.spawn(overview::keep_fresh(head.clone()));
    services.spawn(power::switch_in_turn(head.clone()));
    services.spawn(power::recover(head.clone()));
    services.spawn(rollout::drive(head.clone()));
    services.spawn(jobs::keep_roll(head.clone()));
    services.spawn(webhook::deliver(head.clone()));
    let (address, routes) = (head.config().api.listen, api::routes(head.clone()));
    let listener =
        http::listen((*address.ip(), address.port()), routes.clone().merge(web::routes()), None);
    services.spawn(listener.context("the dashboard and the API need api.listen")?);
    info!("the dashboard is at http://{address}; `rigboot token create` lets you in");
    // Last, so that whoever gets an answer here knows that the rest is up.
    let socket = api::socket_path(data);
    services.spawn(http::listen_unix(&socket, routes)?);
    services.spawn(config::Source::follow(head.clone()));

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        Some(ended) = services.join_next() => Err(anyhow!("a service ended: {ended:?}")),
    };
    services.shutdown().await;
    let _ = fs::remove_file(socket);
    info!("stopped");
    outcome
}

fn claim(state: &Path) -> Result<File> {
    let lock = (DirBuilder::new().recursive(true).mode(0o700).create(state))
        .and_then(|()| File::create(state.join("lock")))
        .with_context(|| format!("cannot write to {}", state.display()))?;
    lock.try_lock()
        .map_err(|_| anyhow!("another head is already serving from {}", state.display()))?;
    Ok(lock)
}
