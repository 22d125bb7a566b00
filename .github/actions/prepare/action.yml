name: prepare
description: Brings a hosted runner up to what the Makefile expects
runs:
  using: composite
  steps:
    - uses: ./.github/actions/rust
    # Ubuntu lets no ordinary user create the namespaces of a job's sandbox.
    - shell: bash
      run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
    # Images and Debian trees need the room.
    - shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
    # Ubuntu 24.04's debian-archive-keyring lacks Debian 13's keys.
    - shell: bash
      run: |
        sudo apt-get update && sudo apt-get install --yes debian-archive-keyring
        docker run --rm debian:trixie-slim tar -C /usr/share/keyrings -c . | sudo tar -C /usr/share/keyrings -x
