ARG RUST_IMAGE=rust:1-trixie
ARG DEBIAN_IMAGE=debian:trixie-slim

FROM ${RUST_IMAGE} AS build
COPY . /source
RUN cargo install --locked --path /source/cli --root /installed --target-dir /tmp/target \
    && rm -rf /tmp/target

FROM ${DEBIAN_IMAGE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl mmdebstrap mount \
        openssh-client openssl squashfs-tools \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /installed/bin/ /usr/local/bin/
COPY docker/entrypoint.sh /usr/local/bin/entrypoint
ENTRYPOINT ["entrypoint"]
