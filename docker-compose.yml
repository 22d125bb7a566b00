# The head node. Copy .env.example to .env, name the interface, and run `docker compose up`.

x-rigboot: &rigboot
  image: ${RIGBOOT_IMAGE:-localhost/rigboot}
  init: true

x-faces-the-nodes: &faces-the-nodes
  <<: *rigboot
  # DHCP is broadcast, which no port mapping carries.
  network_mode: host
  environment:
    INTERFACE: ${INTERFACE:-}
    RANGE: ${RANGE:-}
    PROXY: ${PROXY:-}
    ALLOW_OTHER_DHCP: ${ALLOW_OTHER_DHCP:-}
  read_only: true
  cap_drop: [ALL]
  cap_add: [NET_BIND_SERVICE]
  security_opt: ["no-new-privileges:true"]

x-slurm: &slurm
  image: ${RIGBOOT_IMAGE:-localhost/rigboot}-slurm
  init: true
  profiles: [slurm, team]
  # Nodes call slurmctld, and srun too.
  network_mode: host
  # bubblewrap needs these to build the sandbox of a job's command. The command gets none of them.
  cap_add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
  security_opt: ["apparmor:unconfined", "seccomp:unconfined"]
  # squashfuse mounts the volumes of a job.
  devices: [/dev/fuse]
  restart: unless-stopped
  logging: &logging
    driver: json-file
    options: { max-size: 20m, max-file: "3" }

services:
  # Stops `up` at once, and for good, if no interface is named or the configuration cannot be read.
  check:
    <<: *faces-the-nodes
    build: &build
      context: .
      dockerfile: docker/Dockerfile
      target: head
      args:
        RUST_IMAGE: ${RUST_IMAGE:-rust:1-trixie}
        DEBIAN_IMAGE: ${DEBIAN_IMAGE:-debian:trixie-slim}
        JOB_PACKAGES: ${JOB_PACKAGES:-}
    command: [check, --can-start]
    volumes:
      - ${CONFIG_DIR:-./config}:/var/lib/rigboot/config:ro

  # Runs profiles' scripts and recipes, so it sees neither the keys nor the boot network.
  builder:
    <<: *rigboot
    depends_on:
      check: { condition: service_completed_successfully }
    command: [build-defaults]
    # mmdebstrap mounts /proc and /sys in the tree that it fills.
    cap_add: [SYS_ADMIN]
    security_opt: ["apparmor:unconfined"]
    environment: ["PLUGINS=${PLUGINS:-}", http_proxy, https_proxy, no_proxy]
    volumes:
      # `rigboot import` writes here.
      - ${CONFIG_DIR:-./config}:/var/lib/rigboot/config
      - artifacts:/var/lib/rigboot/artifacts
      - cache:/var/lib/rigboot/cache
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

  head:
    <<: *faces-the-nodes
    depends_on:
      builder: { condition: service_completed_successfully }
    command: [serve]
    restart: unless-stopped
    healthcheck:
      test: [CMD, rigboot, release, list]
      interval: 15s
      start_period: 30s
    logging: *logging
    volumes:
      - ${CONFIG_DIR:-./config}:/var/lib/rigboot/config
      - artifacts:/var/lib/rigboot/artifacts:ro
      - state:/var/lib/rigboot/state
      - jobs:/var/lib/rigboot/jobs
      - services:/var/lib/rigboot/services
      - slurm:/var/lib/rigboot/slurm

  # This service routes the nodes' traffic, where rigboot.toml says `gateway = true`.
  gateway:
    <<: *rigboot
    profiles: [gateway]
    depends_on: [head]
    command: [gateway]
    network_mode: host
    cap_drop: [ALL]
    # iptables-legacy needs a raw socket.
    cap_add: [NET_ADMIN, NET_RAW]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    logging: *logging
    volumes:
      - services:/var/lib/rigboot/services

  # This service runs munged, slurmctld and the controllers of jobs.
  slurm:
    <<: *slurm
    build: { <<: *build, target: slurm }
    depends_on: [head]
    command: [slurm]
    volumes:
      - ${CONFIG_DIR:-./config}:/var/lib/rigboot/config:ro
      - artifacts:/var/lib/rigboot/artifacts:ro
      - jobs:/var/lib/rigboot/jobs
      - services:/var/lib/rigboot/services
      - slurm:/var/lib/rigboot/slurm
      - homes:/home
      # With one set of accounts, Slurm knows a new user as soon as she can log in.
      - accounts:/etc/userdb

  # Listed users log in to this service. It has neither the configuration nor any key of the head's.
  login:
    <<: *slurm
    profiles: [team]
    depends_on: [slurm]
    command: [login, --port, "${LOGIN_PORT:-2222}"]
    # When memory runs out, the kernel must kill a user's program before the head.
    oom_score_adj: 500
    volumes:
      - artifacts:/var/lib/rigboot/artifacts
      - jobs:/var/lib/rigboot/jobs
      - login:/var/lib/rigboot/login
      - services:/var/lib/rigboot/services
      - homes:/home
      - accounts:/etc/userdb

  # This service gives the nodes the users' homes.
  nfs:
    <<: *slurm
    profiles: [team]
    depends_on: [slurm]
    command: [nfs]
    # The server opens files by their handles, and mounts the homes for itself.
    cap_add: [DAC_READ_SEARCH, SYS_ADMIN]
    devices: []
    volumes:
      - nfs:/var/lib/rigboot/nfs
      - services:/var/lib/rigboot/services:ro
      - homes:/home

  # `./rigboot` starts this service for `job submit` and Slurm's commands. It has no keys.
  jobs:
    <<: *slurm
    profiles: [tools]
    restart: "no"
    volumes:
      - artifacts:/var/lib/rigboot/artifacts:ro
      - jobs:/var/lib/rigboot/jobs
      - services:/var/lib/rigboot/services:ro

  # `./rigboot` starts this service for the commands that need more than the head may touch.
  tools:
    <<: *rigboot
    profiles: [tools]
    network_mode: none
    volumes:
      - ${CONFIG_DIR:-./config}:/var/lib/rigboot/config
      - artifacts:/var/lib/rigboot/artifacts
      - cache:/var/lib/rigboot/cache
      - state:/var/lib/rigboot/state
      # `rigboot repair` learns here that a head has served, even if all of its state is lost.
      - services:/var/lib/rigboot/services:ro

volumes:
  accounts:
  artifacts:
  cache:
  homes:
  jobs:
  login:
  nfs:
  services:
  slurm:
  state:
