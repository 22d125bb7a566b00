name: rust
description: Installs the one Rust version that the project is tested with
runs:
  using: composite
  steps:
    # The version is fixed, so that a new release's lints cannot fail a change that is not at fault.
    # Keep it equal to rust-version in Cargo.toml and RUST_VERSION in scripts/install-missing.
    - shell: bash
      run: |
        rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt --no-self-update
        rustup default 1.95.0
