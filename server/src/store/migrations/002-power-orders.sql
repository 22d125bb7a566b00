-- The operator's orders that wait for a node's Slurm jobs to end.
CREATE TABLE power_orders (
    mac TEXT PRIMARY KEY REFERENCES nodes (mac) ON DELETE CASCADE,
    -- JSON.
    waiting TEXT NOT NULL
) STRICT, WITHOUT ROWID;
