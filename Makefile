# Network namespaces and image builds need root. Cargo itself never runs as root on your behalf.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER := $(if $(AS_ROOT),$(AS_ROOT),env)

# Two guests at a time suit two cores.
TEST_THREADS ?= 2
CARGO_TEST := RUSTC_WRAPPER="$(CURDIR)/scripts/rustc-for-tests" \
	cargo test --release --locked --workspace --tests --no-fail-fast -- --test-threads=$(TEST_THREADS)

.PHONY: build dist image demo lint test test-full test-gpu bench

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

# With --release, clippy shares its macros and C libraries with the build.
lint:
	scripts/install-missing build lint
	cargo fmt --all --check
	cargo clippy --release --locked --workspace --all-targets -- --deny warnings
	find . -name target -prune -o -type f \( -name '*.sh' -o -path './scripts/*' -o -path ./.ci/run -o -path ./rigboot -o -path ./examples/worker/my-worker \) \
		-exec shellcheck {} +
	target/python-linters/bin/ruff check --quiet
	target/python-linters/bin/ruff format --check --quiet
	target/python-linters/bin/mypy --strict --cache-dir target/mypy-cache plugins/weights/python/rigboot_weights examples

test: lint build
	scripts/install-missing demo test
	$(CARGO_TEST)

test-full: lint build
	scripts/install-missing demo test test-full pytorch
	target/actionlint/bin/actionlint
	target/pytorch/bin/pip install --quiet ./plugins/weights/python
	$(CARGO_TEST) --include-ignored --skip on_a_real_gpu

# Needs neither root nor an image, so it also runs in a rented container.
test-gpu: build
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=env \
		cargo test --release --locked --workspace --test e2e -- --ignored --nocapture on_a_real_gpu
	target/release/bench gpu

bench: build
	scripts/install-missing demo test bench $(if $(filter weights,$(NAME)),pytorch)
	$(AS_ROOT) target/release/bench $(NAME) $(CASES)
