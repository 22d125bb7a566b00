-- JSON: the machine that the node is bound to. It holds only hashes of serial numbers.
ALTER TABLE nodes ADD COLUMN binding TEXT NOT NULL DEFAULT '{}';

-- JSON: the switch ports that option 82 named before the boot registered.
ALTER TABLE boots ADD COLUMN ports TEXT NOT NULL DEFAULT '[]';
-- Why its registration was refused. Nothing that the machine reports can clear this.
ALTER TABLE boots ADD COLUMN refusal TEXT;

-- The serial numbers of each node's last registration, to find those that many machines share.
CREATE TABLE serials (
    hash TEXT NOT NULL,
    mac TEXT NOT NULL REFERENCES nodes (mac) ON DELETE CASCADE,
    PRIMARY KEY (hash, mac)
) STRICT, WITHOUT ROWID;
CREATE INDEX serials_by_node ON serials (mac);
