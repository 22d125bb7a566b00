-- The last Slurm jobs that have ended. A job that was requeued has a row for each start.
CREATE TABLE ended_jobs (
    -- The runs of Rigboot's own jobs are counted apart, so that they push out no plain job.
    is_run INTEGER NOT NULL,
    turn INTEGER NOT NULL,
    id INTEGER NOT NULL,
    started_s INTEGER NOT NULL,
    submitted_as INTEGER NOT NULL,
    owner TEXT NOT NULL,
    record TEXT NOT NULL,
    UNIQUE (is_run, turn),
    UNIQUE (id, started_s)
) STRICT;
CREATE INDEX ended_jobs_by_owner ON ended_jobs (owner, turn) WHERE NOT is_run;
CREATE INDEX ended_jobs_by_number ON ended_jobs (submitted_as) WHERE NOT is_run;

-- What all ended jobs have used. No row is deleted.
CREATE TABLE monthly_usage (
    month TEXT NOT NULL,
    owner TEXT NOT NULL,
    jobs INTEGER NOT NULL,
    gpu_seconds INTEGER NOT NULL,
    cpu_seconds INTEGER NOT NULL,
    PRIMARY KEY (month, owner)
) STRICT;

-- How far each of Slurm's logs of ended jobs has been read.
CREATE TABLE ended_job_logs (
    minute INTEGER PRIMARY KEY,
    bytes_read INTEGER NOT NULL
) STRICT;
