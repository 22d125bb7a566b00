//! The Slurm jobs that have ended, and what they have used.
