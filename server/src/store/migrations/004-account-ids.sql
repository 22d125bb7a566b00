-- Every UID and GID that was ever given out. No row is deleted, so no ID passes to another name.
CREATE TABLE account_ids (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    -- A user's own GID. A Unix group has none.
    user_gid INTEGER,
    -- Of a name's IDs, the one with the highest turn is in use.
    turn INTEGER NOT NULL
) STRICT;
