name: daily

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-full:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make test-full
      - if: failure()
        uses: ./.github/actions/keep-logs

  # A new advisory has nothing to do with the change at hand, so it fails no pull request.
  audit:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/rust
      - run: make audit

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make dist image
      - uses: actions/upload-artifact@v4
        with:
          name: rigboot
          path: |
            target/dist
            target/image
          retention-days: 14
