CREATE TABLE leases (
    mac TEXT PRIMARY KEY,
    address TEXT NOT NULL UNIQUE,
    expires_s INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE releases (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    payload TEXT NOT NULL,
    signature TEXT NOT NULL,
    note TEXT NOT NULL,
    created_ms INTEGER NOT NULL
) STRICT;

CREATE TABLE pointers (
    group_name TEXT PRIMARY KEY,
    current INTEGER NOT NULL REFERENCES releases,
    previous INTEGER REFERENCES releases
) STRICT;

CREATE TABLE nodes (
    number INTEGER PRIMARY KEY,
    mac TEXT NOT NULL UNIQUE,
    secret TEXT NOT NULL,
    first_seen_ms INTEGER NOT NULL,
    approved INTEGER NOT NULL DEFAULT 0,
    ipxe_pending INTEGER NOT NULL DEFAULT 0,
    -- JSON: the GPUs that it should have, and its last results.
    hardware TEXT NOT NULL DEFAULT '{}',
    -- JSON: what groups match it by.
    traits TEXT NOT NULL DEFAULT '{}',
    -- Boots up to this one count neither as a loop nor against their release.
    forgiven_boot INTEGER NOT NULL DEFAULT 0,
    -- The state that the feed last gave for it.
    announced TEXT NOT NULL DEFAULT 'unseen'
) STRICT;

CREATE TABLE environments (
    hash TEXT PRIMARY KEY,
    body BLOB NOT NULL
) STRICT;

CREATE TABLE boots (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    mac TEXT NOT NULL REFERENCES nodes (mac) ON DELETE CASCADE,
    started_ms INTEGER NOT NULL,
    address TEXT,
    -- JSON, set when the loader asks what to boot.
    plan TEXT,
    -- JSON, set at registration.
    inventory TEXT,
    -- Set on the node's last registered boot alone.
    token_hash TEXT UNIQUE,
    milestone TEXT,
    -- JSON: where its proofs stand.
    proof TEXT NOT NULL DEFAULT '{}',
    -- JSON: its workers' units.
    units TEXT NOT NULL DEFAULT '[]',
    -- Why it may not have the settings of its plan.
    unapplied TEXT,
    -- JSON: the order to reboot or power off.
    ending TEXT,
    -- These three sum up the boot's events.
    stage TEXT,
    problem TEXT,
    updated_ms INTEGER NOT NULL
) STRICT;
CREATE INDEX boots_by_node ON boots (mac, number);

CREATE TABLE events (
    number INTEGER PRIMARY KEY,
    boot INTEGER NOT NULL REFERENCES boots ON DELETE CASCADE,
    -- Its place in the node's own report. NULL for what the head saw itself.
    place INTEGER,
    at_ms INTEGER NOT NULL,
    stage TEXT NOT NULL,
    outcome TEXT NOT NULL,
    detail TEXT NOT NULL,
    uptime_ms INTEGER,
    UNIQUE (boot, place)
) STRICT;

CREATE TABLE proofs (
    number INTEGER PRIMARY KEY,
    boot INTEGER NOT NULL REFERENCES boots ON DELETE CASCADE,
    at_ms INTEGER NOT NULL,
    device TEXT NOT NULL,
    -- JSON.
    judgement TEXT NOT NULL
) STRICT;
CREATE INDEX proofs_by_boot ON proofs (boot);

-- The last proved rate of each GPU, for the fleet's medians.
CREATE TABLE rates (
    mac TEXT NOT NULL REFERENCES nodes (mac) ON DELETE CASCADE,
    kind TEXT NOT NULL,
    rate REAL NOT NULL
) STRICT;
CREATE INDEX rates_by_node ON rates (mac);
CREATE INDEX rates_by_kind ON rates (kind, rate);

-- A ring for each node: a slot is a time of day.
CREATE TABLE readings (
    mac TEXT NOT NULL REFERENCES nodes (mac) ON DELETE CASCADE,
    slot INTEGER NOT NULL,
    at_ms INTEGER NOT NULL,
    -- JSON.
    readings TEXT NOT NULL,
    PRIMARY KEY (mac, slot)
) STRICT, WITHOUT ROWID;

CREATE TABLE secrets (
    -- A new value gets a new number.
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    -- 'all', 'group:NAME' or 'node:MAC'.
    audience TEXT NOT NULL,
    name TEXT NOT NULL,
    value BLOB NOT NULL,
    set_ms INTEGER NOT NULL,
    UNIQUE (audience, name)
) STRICT;

CREATE TABLE rollouts (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    -- JSON.
    course TEXT NOT NULL
) STRICT;

CREATE TABLE rollout_members (
    rollout INTEGER NOT NULL REFERENCES rollouts ON DELETE CASCADE,
    mac TEXT NOT NULL,
    -- JSON.
    member TEXT NOT NULL,
    PRIMARY KEY (rollout, mac)
) STRICT, WITHOUT ROWID;

-- What a node has done in a job.
CREATE TABLE tallies (
    mac TEXT NOT NULL REFERENCES nodes (mac) ON DELETE CASCADE,
    -- The job's ID.
    job TEXT NOT NULL,
    submitted_ms INTEGER NOT NULL,
    checked INTEGER NOT NULL,
    caught TEXT,
    pardoned INTEGER NOT NULL,
    PRIMARY KEY (mac, job)
) STRICT, WITHOUT ROWID;

-- All that happens in the fleet, in one order, for the event stream and the webhook.
CREATE TABLE feed (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    at_ms INTEGER NOT NULL,
    kind TEXT NOT NULL,
    mac TEXT,
    what TEXT NOT NULL,
    detail TEXT NOT NULL,
    failure INTEGER NOT NULL
) STRICT;

-- How far the webhook has come in the feed.
CREATE TABLE webhook (delivered INTEGER NOT NULL) STRICT;
INSERT INTO webhook VALUES (0);

CREATE TABLE tokens (
    name TEXT PRIMARY KEY,
    hash TEXT NOT NULL UNIQUE,
    admin INTEGER NOT NULL,
    created_ms INTEGER NOT NULL
) STRICT;

CREATE TABLE audit (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    at_ms INTEGER NOT NULL,
    actor TEXT NOT NULL,
    request TEXT NOT NULL,
    status INTEGER NOT NULL
) STRICT;
