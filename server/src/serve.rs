//! Builds the head's parts and starts them. This is the one file that knows them all.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use axum::Router;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rigboot_delivery::store::Artifacts;
use rigboot_formats::DataDir;
use rigboot_services::daemon::stop_signal;
use rigboot_spool::Spool;
use rigboot_spool::cluster::SlurmReport;
use rigboot_team::ServiceDirectory;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::booter::Booter;
use crate::clock::unix_ms;
use crate::config::{Config, ConfigSource, Overrides};
use crate::control::cards::Cards;
use crate::control::disk_space::DiskSpace;
use crate::control::gateway::GatewaySync;
use crate::control::integrity::{ReleaseCheck, StateCheck, VolumeCheck};
use crate::control::names::NameSync;
use crate::control::power::Power;
use crate::control::power::orders::{PowerOrderTask, PowerOrders};
use crate::control::power::recovery::PowerRecovery;
use crate::control::power::switching::PowerSwitching;
use crate::control::proofs::Proofs;
use crate::control::rollout::Rollouts;
use crate::control::rollout::task::RolloutTask;
use crate::control::service_audit::ServiceAudit;
use crate::control::slurm::{SlurmMembers, SlurmSync};
use crate::control::task::drive;
use crate::control::team::TeamSync;
use crate::control::upkeep::{
    ConfigReload, DatabasePruning, STRANGERS_EVENTS_PER_PRUNING, StatusRefresh, StrangerPruning,
    VolumeUpkeep,
};
use crate::control::webhook::Webhook;
use crate::doctor;
use crate::model::start::HeadStart;
use crate::net::api::certificate::ApiCertificate;
use crate::net::api::{ApiRoutes, NodeLookup, listener, user_socket};
use crate::net::boot::files::FileRoutes;
use crate::net::boot::loaders::Loaders;
use crate::net::boot::peers::PeerRoutes;
use crate::net::boot::progress::ProgressRoutes;
use crate::net::boot::sender::FileSender;
use crate::net::dhcp::{DhcpServer, Vacancy};
use crate::net::dns::DnsServer;
use crate::net::listeners::{Listeners, NodeServers};
use crate::net::log_listener::LogListener;
use crate::net::node::link::LinkServer;
use crate::net::node::registered::RegisteredRoutes;
use crate::net::node::registration::RegistrationRoute;
use crate::net::node::runs::RunRoutes;
use crate::net::node::volumes::VolumeRoutes;
use crate::net::{http, web};
use crate::state::accounts::UserAccounts;
use crate::state::boots::Boots;
use crate::state::changes::ChangedNodes;
use crate::state::drains::Drains;
use crate::state::event_log::EventLog;
use crate::state::faults::HeadFaults;
use crate::state::groups::Groups;
use crate::state::integrity;
use crate::state::keys::Keys;
use crate::state::leases::Leases;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::logs::NodeLogs;
use crate::state::names::{Names, head_names};
use crate::state::nodes::Registry;
use crate::state::optional_ports::OptionalPorts;
use crate::state::peers::Peers;
use crate::state::releases::Releases;
use crate::state::removal::NodeRemoval;
use crate::state::reputation::Reputations;
use crate::state::secrets::Secrets;
use crate::state::volumes::Volumes;
use crate::status::cache::StatusCache;
use crate::status::detail::NodeDetails;
use crate::status::facts::FactReader;
use crate::store::Store;

/// Builds a struct whose fields are clones of the fields of `$from` with the same names. Fields
/// after the semicolon are given as usual.
macro_rules! wire {
    ($from:expr => $part:ident { $($shared:ident),* $(; $($own:tt)*)? }) => {
        $part { $($shared: $from.$shared.clone(),)* $($($own)*)? }
    };
}

/// Serves until a service fails or a signal arrives.
pub async fn serve(data: &DataDir, overrides: Overrides) -> Result<()> {
    integrity::refuse_unfinished_restore(data)?;
    let source = ConfigSource::new(data, overrides);
    if let Err(error) = source.create_if_missing() {
        warn!("{error:#}");
    }
    let live_config = LiveConfig::load(source)?;
    let config = live_config.get();
    config.require_interface()?;
    config.findings.warnings.iter().for_each(|warning| warn!("{warning}"));
    let _lock = lock_state(data)?;
    check_machine(&config)?;

    let parts = Parts::build(data, live_config, HeadStart::at(unix_ms())).await?;
    if let Err(error) = parts.releases.ensure_first().await {
        warn!("no node can boot yet: {error:#}; then run `rigboot release create --promote`");
    }
    if let Err(error) = integrity::mark_as_served(data) {
        warn!("{error:#}");
    }
    let mut services = JoinSet::new();
    let listeners =
        Listeners::start(parts.node_servers(), parts.faults.clone(), parts.services.clone());
    services.spawn(drive(listeners.await?));
    if let Some(fault) = parts.config.fault() {
        let detail = format!("{fault}; the head has started with its last good configuration");
        parts.faults.alert("configuration", detail);
    }
    config.networks.iter().for_each(|network| info!("{network}"));
    parts.start_tasks(&mut services);

    let api = parts.api_routes();
    let with_dashboard = api.clone().merge(web::routes());
    let (certificate, faults) = (parts.certificate.clone(), parts.faults.clone());
    services.spawn(listener::listen(config.api.listen, with_dashboard, certificate, faults));
    match user_socket::listen(&data.user_socket(), api.clone()) {
        Ok(listener) => {
            services.spawn(listener);
        }
        Err(error) => warn!("users cannot reach the head: {error:#}"),
    }
    // The socket comes last, so that whoever gets an answer on it knows that the rest is up.
    services.spawn(http::listen_unix(&data.api_socket(), api)?);

    parts.config.keep_as_last_good();

    // Holding the first configuration would keep its list of nodes in memory after a reload.
    drop(config);

    let result = tokio::select! {
        stopped = stop_signal() => stopped,
        Some(ended) = services.join_next() => Err(anyhow!("a service ended: {ended:?}")),
    };
    services.shutdown().await;
    let _ = fs::remove_file(data.api_socket());
    if let Err(error) = parts.store.close().await {
        warn!("the database is whole only with its -wal file: {error:#}");
    }
    info!("stopped");
    result
}

fn lock_state(data: &DataDir) -> Result<File> {
    let state = data.state();
    let lock = (DirBuilder::new().recursive(true).mode(0o700).create(&state))
        .and_then(|()| File::create(data.head_lock()))
        .with_context(|| format!("cannot write to {}", state.display()))?;
    lock.try_lock()
        .map_err(|_| anyhow!("another head is already serving from {}", state.display()))?;
    Ok(lock)
}

/// Warns of low kernel limits and of what the networks lack.
fn check_machine(config: &Config) -> Result<()> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let findings = doctor::limits(config).into_iter().chain(doctor::networks(config));
    for warning in findings.filter_map(Result::err) {
        warn!("{warning}");
    }
    Ok(())
}

/// The parts that several servers or tasks share. No part holds this struct. Building it opens no
/// socket and starts no task, so tests can build it too.
pub(crate) struct Parts {
    pub data: DataDir,
    pub head_start: HeadStart,
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub keys: Arc<Keys>,
    pub certificate: Arc<ApiCertificate>,
    pub spool: Arc<Spool>,
    pub services: ServiceDirectory,
    pub accounts: Arc<UserAccounts>,
    pub changed: Arc<ChangedNodes>,
    pub events: Arc<EventLog>,
    pub faults: Arc<HeadFaults>,
    pub registry: Arc<Registry>,
    pub leases: Arc<Leases>,
    pub links: Arc<Links>,
    pub names: Arc<Names>,
    pub optional_ports: Arc<OptionalPorts>,
    pub logs: Arc<NodeLogs>,
    pub boots: Arc<Boots>,
    pub releases: Arc<Releases>,
    pub secrets: Arc<Secrets>,
    pub groups: Arc<Groups>,
    pub drains: Arc<Drains>,
    pub reputations: Arc<Reputations>,
    pub peers: Arc<Peers>,
    pub volumes: Arc<Volumes>,
    pub booter: Arc<Booter>,
    pub status: Arc<StatusCache>,
    pub proofs: Arc<Proofs>,
    pub power: Arc<Power>,
    pub power_orders: Arc<PowerOrders>,
    pub rollouts: Arc<Rollouts>,
    pub slurm_members: Arc<SlurmMembers>,
}

impl Parts {
    /// Builds the layers from the bottom up.
    pub async fn build(data: &DataDir, config: LiveConfig, head_start: HeadStart) -> Result<Self> {
        let config = Arc::new(config);
        integrity::admit_head(data)?;
        let store = Store::open(&data.database())?;

        let keys = Arc::new(Keys::load_or_create(data)?);
        let spool = Arc::new(Spool::in_data_dir(data));
        let accounts = Arc::new(UserAccounts::load(config.clone(), store.clone()).await?);
        let changed = Arc::new(ChangedNodes::new(store.clone()));
        let events = Arc::new(EventLog { config: config.clone(), store: store.clone() });
        let registry =
            Arc::new(Registry::load(config.clone(), store.clone(), changed.clone()).await?);
        let leases = Arc::new(Leases::load(store.clone(), config.get()).await?);
        let links = Arc::new(Links::default());
        let names = Arc::new(Names::new(head_names()));
        let optional_ports = Arc::new(OptionalPorts::default());
        let standings = registry.clone();
        let is_stranger = move |mac| standings.is_stranger(mac);
        let logs = Arc::new(NodeLogs::open(data.logs(), is_stranger)?);
        let boots = Arc::new(Boots {
            config: config.clone(),
            store: store.clone(),
            registry: registry.clone(),
            links: links.clone(),
            logs: logs.clone(),
            log_throttle: Default::default(),
            strangers_throttle: Default::default(),
            // Those of earlier runs are pruned at once.
            strangers_events: STRANGERS_EVENTS_PER_PRUNING.into(),
        });
        let artifacts = Artifacts::in_data_dir(data);
        let releases =
            Releases::load(config.clone(), store.clone(), changed.clone(), artifacts, keys.clone());
        let releases = Arc::new(releases.await?);
        let secrets = Arc::new(Secrets::load(store.clone(), keys.derived_munge_key()).await?);
        let groups = Arc::new(Groups {
            config: config.clone(),
            store: store.clone(),
            keys: keys.clone(),
            releases: releases.clone(),
            secrets: secrets.clone(),
        });
        groups.report_uses();
        config.prefer_last_good();
        let slurm_report = spool.slurm_report().map(SlurmReport::under_new_names);
        let drains = Arc::new(Drains::new(head_start, slurm_report));
        let reputations = Arc::new(Reputations::new(store.clone(), changed.clone()));
        let volumes = Arc::new(Volumes::load(data, Instant::now()));

        let booter = Arc::new(Booter {
            config: config.clone(),
            store: store.clone(),
            registry: registry.clone(),
            releases: releases.clone(),
            secrets: secrets.clone(),
            boots: boots.clone(),
            links: links.clone(),
            names: names.clone(),
            optional_ports: optional_ports.clone(),
        });

        let facts = FactReader {
            booter: booter.clone(),
            links: links.clone(),
            reputations: reputations.clone(),
            volumes: volumes.clone(),
        };
        let status = Arc::new(StatusCache::new(store.clone(), facts, changed.clone(), head_start));

        let power = Arc::new(Power::new(
            config.clone(),
            store.clone(),
            registry.clone(),
            links.clone(),
            logs.clone(),
            events.clone(),
        ));
        let cards = Arc::new(Cards {
            store: store.clone(),
            booter: booter.clone(),
            boots: boots.clone(),
            links: links.clone(),
            drains: drains.clone(),
            events: events.clone(),
            power: power.clone(),
            drain_limits: Default::default(),
            canary_changes: Default::default(),
        });
        let permits = || Arc::new(Semaphore::new(config.get().proof.concurrency));
        let proofs = Arc::new(Proofs {
            config: config.clone(),
            store: store.clone(),
            booter: booter.clone(),
            boots: boots.clone(),
            links: links.clone(),
            drains: drains.clone(),
            status: status.clone(),
            cards,
            permits: permits(),
            burn_in_permits: permits(),
        });
        let power_orders =
            Arc::new(PowerOrders::load(power.clone(), drains.clone(), head_start).await?);
        let rollouts = Rollouts::load(
            config.clone(),
            store.clone(),
            releases.clone(),
            status.clone(),
            events.clone(),
        );
        let rollouts = Arc::new(rollouts.await?);

        Ok(Self {
            data: data.clone(),
            certificate: Arc::new(ApiCertificate::new(data.clone(), config.clone())),
            services: ServiceDirectory::of(data),
            peers: Arc::default(),
            slurm_members: Arc::default(),
            head_start,
            config,
            store,
            keys,
            spool,
            accounts,
            changed,
            faults: Arc::new(HeadFaults::new(events.clone())),
            events,
            registry,
            leases,
            links,
            names,
            optional_ports,
            logs,
            boots,
            releases,
            secrets,
            groups,
            drains,
            reputations,
            volumes,
            booter,
            status,
            proofs,
            power,
            power_orders,
            rollouts,
        })
    }

    fn start_tasks(&self, services: &mut JoinSet<()>) {
        let Self { power, status, head_start, .. } = self;
        services.spawn(drive(self.config_reload()));
        services.spawn(drive(DatabasePruning(self.store.clone())));
        services.spawn(drive(wire!(self => StrangerPruning { boots; removal: self.removal() })));
        services
            .spawn(drive(wire!(self => DiskSpace { data, store, faults; has_set_aside: false })));
        services.spawn(drive(wire!(self => StateCheck { data, keys, faults; last: None })));
        services.spawn(drive(
            wire!(self => ReleaseCheck { releases, keys, faults; signatures: Default::default() }),
        ));
        services
            .spawn(drive(wire!(self => VolumeCheck { data, faults; last: Default::default() })));
        services.spawn(drive(VolumeUpkeep(self.volumes.clone())));
        services.spawn(drive(StatusRefresh(status.clone())));
        services.spawn(drive(PowerSwitching::new(power.clone(), status.clone())));
        services.spawn(drive(PowerRecovery::new(power.clone(), status.clone(), *head_start)));
        services.spawn(drive(PowerOrderTask(self.power_orders.clone())));
        services.spawn(drive(self.rollout_task()));
        services.spawn(drive(self.slurm_sync()));
        services.spawn(drive(self.team_sync()));
        services.spawn(drive(wire!(self => ServiceAudit { services, store })));
        services.spawn(drive(self.webhook()));
        services.spawn(drive(wire!(self => NameSync {
            config, store, links, leases, status, names, services;
            done: Default::default(),
        })));
        services.spawn(drive(
            wire!(self => GatewaySync { config, services; done: Default::default() }),
        ));
    }

    pub fn config_reload(&self) -> ConfigReload {
        wire!(self => ConfigReload { config, groups, faults; seen_change: None })
    }

    pub fn removal(&self) -> Arc<NodeRemoval> {
        Arc::new(
            wire!(self => NodeRemoval { config, store, registry, secrets, leases, links, logs }),
        )
    }

    pub fn rollout_task(&self) -> RolloutTask {
        wire!(self => RolloutTask { rollouts, links, drains, power, head_start })
    }

    pub fn slurm_sync(&self) -> SlurmSync {
        wire!(self => SlurmSync {
            store, spool, booter, status, drains, reputations, slurm_members, head_start;
            munge_key_path: self.data.munge_key(),
            done: Default::default(),
        })
    }

    pub fn team_sync(&self) -> TeamSync {
        wire!(self => TeamSync {
            services, accounts, booter, registry, links, status;
            done: Default::default(),
        })
    }

    pub fn webhook(&self) -> Webhook {
        wire!(self => Webhook { config, store, events })
    }

    pub fn node_servers(&self) -> NodeServers {
        let dhcp = wire!(self => DhcpServer {
            config, store, registry, leases, boots, booter, optional_ports, faults;
            vacancy: Arc::new(Vacancy::new(self.leases.clone(), self.boots.clone())),
            warnings: Default::default(),
        });
        let loaders = Arc::new(wire!(self => Loaders {
            config, registry, leases, boots, releases, booter;
            cache: Default::default(),
        }));
        let sender = FileSender::new(self.registry.clone(), self.boots.clone());
        let files = wire!(self => FileRoutes { releases, peers; sender });
        let peers = wire!(self => PeerRoutes { config, registry, boots, releases, peers });
        let progress = wire!(self => ProgressRoutes {
            config, keys, registry, leases, boots, peers, booter;
            warnings: Default::default(),
        });

        let registration = wire!(self => RegistrationRoute {
            config, keys, registry, releases, leases, boots, links, drains
        });
        let link_server = Arc::new(
            wire!(self => LinkServer { config, store, boots, links, logs, changed, proofs }),
        );
        let registered = wire!(self => RegisteredRoutes { store, booter, accounts; link_server });
        let runs = wire!(self => RunRoutes { config, registry, spool });
        let volumes = wire!(self => VolumeRoutes {
            store, keys, booter, volumes, changed, head_start;
            piece_connections: Default::default(),
        });

        NodeServers {
            config: self.config.clone(),
            dhcp: Arc::new(dhcp),
            dns: Arc::new(DnsServer::new(self.config.clone(), self.names.clone())),
            optional_ports: self.optional_ports.clone(),
            log_listener: wire!(self => LogListener { registry, logs }),
            boot_routes: (loaders.clone().router())
                .merge(files.into_router())
                .merge(peers.into_router())
                .merge(progress.into_router()),
            node_routes: (registration.into_router())
                .merge(registered.into_router())
                .merge(runs.into_router())
                .merge(volumes.into_router()),
            keys: self.keys.clone(),
            loaders,
        }
    }

    pub fn api_routes(&self) -> Router {
        let lookup = Arc::new(wire!(self => NodeLookup { config, store, registry }));
        let removal = self.removal();
        let facts = wire!(self => FactReader { booter, links, reputations, volumes });
        let details = Arc::new(wire!(self => NodeDetails { store; facts }));
        let routes = wire!(self => ApiRoutes {
            config, store, spool, registry, boots, links, logs, events, releases, secrets,
            reputations, booter, status, proofs, power, power_orders, rollouts, slurm_members,
            certificate, volumes, accounts, faults, groups;
            lookup, removal, details
        });
        routes.into_router()
    }
}
