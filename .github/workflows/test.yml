name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/rust
      # Ubuntu lets no ordinary user create the namespaces of a job's sandbox.
      - run: sudo apt-get install --yes bubblewrap && sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make check
      - run: make test-head
      - if: failure()
        uses: ./.github/actions/keep-logs

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make test
      - if: failure()
        uses: ./.github/actions/keep-logs
