# Network namespaces and image builds need root. Cargo itself never runs as root on your behalf.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)

# Two guests at a time suit two cores. The head's tests mostly wait, so more of them fit.
test-head: TEST_THREADS ?= 4
test-e2e: TEST_THREADS ?= 2
# The profile of the programs that `test-head` runs: debug or release.
PROGRAMS ?= debug

# Every test is compiled once, in the dev profile. Every command names the whole workspace, since
# another choice of crates would change their features and compile the dependencies again.
CARGO_TEST := cargo test --locked --workspace --no-fail-fast
ROOT_TEST := CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$(or $(AS_ROOT),env)" $(CARGO_TEST)
ROOT_TEST_ARGS = --test-threads=$(TEST_THREADS) $(TEST_ARGS)
ALL_TIERS := test-crates test-head test-e2e PROGRAMS=release

# Tools that scripts/install-missing puts under target/.
export PATH := $(PATH):$(CURDIR)/target/cargo-deny/bin

.PHONY: build dist image demo check lint lint-rust audit bench programs-debug programs-release
.PHONY: test test-full test-one test-crates test-crates-extra test-head test-e2e test-gpu
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

build:
	scripts/install-missing build
	cargo build --release --locked --workspace --bins

dist: build
	scripts/dist target/release target/dist

image: build
	scripts/install-missing demo
	$(AS_ROOT) target/release/rigboot --data target/demo image build --out target/image

demo: build
	scripts/install-missing demo
	$(AS_ROOT) target/release/rigboot --data target/demo demo $(ARGS)

# The first tier installs nothing, and needs no root, network or container engine.
check: lint-rust test-crates

lint-rust:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings

lint:
	scripts/install-missing build lint
	$(MAKE) lint-rust
	cargo deny --locked check licenses bans sources
	find . -name target -prune -o -type f \( -name '*.sh' -o -path './scripts/*' -o -path ./.ci/run -o -path ./rigboot -o -path ./examples/worker/my-worker \) \
		-exec shellcheck {} +
	target/python-linters/bin/ruff check --quiet
	target/python-linters/bin/ruff format --check --quiet
	target/python-linters/bin/mypy --strict --cache-dir target/mypy-cache plugins/weights/python/rigboot_weights examples

# This fetches the RustSec database from GitHub, and so is no part of `test`.
audit:
	scripts/install-missing build deny
	cargo deny --locked check advisories

# Some of the ignored tests need root.
test-crates:
	$(if $(findstring ignored,$(TEST_ARGS)),$(ROOT_TEST),$(CARGO_TEST)) --tests -- $(TEST_ARGS)

# These tests of the crates need root or a package, or take too long for `check`.
EXTRA_TESTS := libfabric_headers the_embedded_code the_cuda_multiplications the_share_of_indices
EXTRA_TESTS += the_device_filter_closes nvml_tunes nvml_of_driver_550 nvml_shows_faults nvml_reaches
EXTRA_TESTS += real_libfabric_lists real_libfabric_warns real_libfabric_fails

# Cargo succeeds when a filter matches no test, so the listing checks that each one does.
test-crates-extra:
	scripts/install-missing libfabric-headers nvml-header
	test "$$($(CARGO_TEST) --tests --quiet -- --list --ignored $(EXTRA_TESTS) | grep -c ': test$$')" = $(words $(EXTRA_TESTS))
	$(ROOT_TEST) --tests -- --ignored $(EXTRA_TESTS)

# Naming a test gives the programs the tests' features, so that both share their dependencies.
programs-debug:
	cargo build --locked --workspace --bins --test head

programs-release: build

# The second tier runs a real head in network namespaces, with a filler release.
test-head:
	scripts/install-missing build head
	$(MAKE) programs-$(PROGRAMS)
	RIGBOOT_TEST_PROGRAMS=$(PROGRAMS) $(ROOT_TEST) --test head -- $(ROOT_TEST_ARGS)

# Guests are emulated, and need optimised programs.
test-e2e: build
	scripts/install-missing demo head test
	RIGBOOT_TEST_PROGRAMS=release $(ROOT_TEST) --test e2e -- $(ROOT_TEST_ARGS)

# The third tier is everything but the slow tests.
test: lint
	scripts/install-missing demo head test
	$(MAKE) --keep-going test-crates-extra $(ALL_TIERS)

test-full: lint
	scripts/install-missing demo head test slow-tests libfabric-headers nvml-header actionlint pytorch python-package
	target/actionlint/bin/actionlint
	$(MAKE) --keep-going $(ALL_TIERS) TEST_ARGS='--include-ignored --skip on_a_real_gpu'

test-one:
	scripts/test-one '$(NAME)'

# This needs neither root nor an image, so it also runs in a rented container. The test itself
# multiplies large matrices on the CPU, and so is optimised too.
test-gpu: build
	cargo test --release --locked --workspace --test e2e -- --ignored --nocapture on_a_real_gpu
	target/release/bench gpu

bench: build
	scripts/install-missing demo head test bench $(if $(filter weights,$(NAME)),pytorch)
	$(AS_ROOT) target/release/bench $(NAME) $(CASES)
