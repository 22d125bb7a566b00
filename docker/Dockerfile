ARG RUST_IMAGE=rust:1-trixie
ARG DEBIAN_IMAGE=debian:trixie-slim

FROM ${RUST_IMAGE} AS build
COPY . /source
RUN cargo install --locked --path /source/cli --root /installed --target-dir /tmp/target \
    && rm -rf /tmp/target

FROM ${DEBIAN_IMAGE} AS head
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl iptables mmdebstrap mount \
        nftables openssh-client openssl skopeo squashfs-tools \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /installed/bin/ /usr/local/bin/
COPY docker/entrypoint.sh /usr/local/bin/entrypoint
ENTRYPOINT ["entrypoint"]

# From the same Debian as the nodes, and so at their version of Slurm.
FROM head AS slurm
ARG JOB_PACKAGES
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap crun less libnss-myhostname \
        libnss-systemd munge nano nfs-ganesha nfs-ganesha-vfs openssh-server procps rsync \
        slurm-client slurmctld squashfuse ${JOB_PACKAGES} \
    && rm -rf /var/lib/apt/lists/* /etc/munge/munge.key /etc/ssh/ssh_host_*
# The plugin `slurm` gives the nodes the same user.
RUN useradd --uid 60900 --user-group --home-dir /tmp --no-create-home --shell /bin/bash \
        --key UID_MAX=60900 --key GID_MAX=60900 rigboot-user
ENV SLURM_CONF=/var/lib/rigboot/jobs/slurm.conf RIGBOOT_CONTAINER=1
