# Every target sets up what it needs. The machine must have Python 3.10 or later, and Rust.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
OLDEST_TORCH := 2.11.*
OLDEST_FRAMEWORKS := 'transformers==4.57.*' 'accelerate==1.12.*' 'lightning==2.5.*' tensorboard
ON_GLOO := REKNIT_TEST_PLANE=gloo
ON_SIM := REKNIT_TEST_DEVICE=sim
BUILD_SIM := tests/scripts/simulated/build.py
GPU ?= cuda
# What is run again with its tensors on a device.
ON_A_DEVICE := tests/recovery/test_recovery.py tests/backend/test_layouts.py tests/snapshots/test_lost_workers.py
FEW_ON_A_DEVICE := -k 'devices or healthy_device or every_point and repair or donors_die and repair or to_one or matches_one_process or kill_anywhere and fsdp or during_the_copy'
# More than there may be cores, since tests spend much of their time in waits.
PYTEST := pytest -n 4 --dist worksteal
NATIVE := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find agent comm config policies protocol shim/src shim/Cargo.toml -type f -not -path 'agent/fuzz/*' \
		\( -name '*.rs' -o -name '*.toml' -o -name '*.py' -o -name '*.css' \))

FUZZ_SECONDS ?= 600
FUZZ_FLAGS = -max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=build/fuzz/$*- build/fuzz/$*
FUZZ_TARGETS := $(notdir $(wildcard agent/fuzz/seeds/*))

.PHONY: demo test test-full test-deploy test-gpu lint bench bench-quick bench-gpu soak fuzz fuzzer wheel

demo: .venv/built
	$(BIN)/python examples/demo.py

test: .venv/built
	cargo test --workspace --locked --quiet
	$(BIN)/$(PYTEST) -m 'not (full or soak)'

# The tests that `make test` leaves out, and then its own on the oldest PyTorch, from the wheel.
test-full: export PATH := $(PATH):$(CURDIR)/.venv/debian/usr/bin:$(CURDIR)/.venv/cluster/bin:/usr/sbin
test-full: .venv/built .venv/full .venv/tools .venv/cluster/bin/helm .venv-oldest/built
	cargo test --workspace --locked --quiet -- --ignored
	$(BIN)/python $(BUILD_SIM)
	$(BIN)/$(PYTEST) -m 'full and not soak' --ignore tests/launch/test_as_root.py
	@# Alone, since a job beside them would see their kills for memory.
	$(BIN)/pytest -m 'not soak' tests/launch/test_as_root.py
	$(ON_GLOO) $(BIN)/$(PYTEST) -m 'not (full or soak)' tests/recovery/test_recovery.py
	$(ON_SIM) $(BIN)/$(PYTEST) -m 'not soak' $(FEW_ON_A_DEVICE) $(ON_A_DEVICE)
	.venv-oldest/bin/$(PYTEST) -m 'not (full or soak)' tests/backend/test_backend.py tests/backend/test_private_names.py \
		tests/backend/test_collectives.py tests/recovery/test_job.py
	.venv-oldest/bin/$(PYTEST) tests/backend/test_layouts.py -k 'compiled or grows_again and (hsdp or inside)'
	.venv-oldest/bin/$(PYTEST) tests/frameworks/test_adapters.py -k 'without_a_fault or every_bit'

# Slurm, Kubernetes and systemd, each in containers of its own. It needs root, and 30 GB in DEPLOY_DIR.
export DEPLOY_DIR ?= /var/tmp/reknit-deploy
test-deploy: export PATH := $(PATH):/usr/sbin
test-deploy: .venv/built .venv/cluster/bin/helm $(DEPLOY_DIR)/made wheel
	tests/deploy/prepare.sh image $(DEPLOY_DIR)
	$(BIN)/pytest tests/deploy

$(DEPLOY_DIR)/made: tests/deploy/prepare.sh | .venv/built
	apt-get update -qq
	apt-get install -qq -y --no-install-recommends buildah debootstrap iproute2 runc >/dev/null
	tests/deploy/prepare.sh roots $(DEPLOY_DIR)
	@touch $@

# These two use $(PYTHON) as it is, with reknit's wheel installed, and for the first also pytest.
test-gpu:
	$(if $(filter sim,$(GPU)),$(PYTHON) $(BUILD_SIM))
	REKNIT_TEST_DEVICE=$(GPU) timeout 8m $(PYTHON) -m pytest -m 'not (soak or simulated)' \
		$(FEW_ON_A_DEVICE) tests/devices $(ON_A_DEVICE) \
		tests/health/test_health.py::test_a_healthy_device_passes_its_test

bench-gpu:
	timeout 8m $(PYTHON) benches/devices.py --device $(GPU) steps memory

lint: .venv/built
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --all-features --locked -- --deny warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

bench: .venv/built .venv/full
	$(BIN)/python benches/compare.py
	$(BIN)/python benches/adapters.py
	$(BIN)/python benches/snapshots.py
	$(BIN)/python benches/idle.py
	$(BIN)/python benches/nodes.py
	$(BIN)/python benches/stuck.py
	$(BIN)/python benches/faults.py
	$(BIN)/python benches/devices.py memory joiner

bench-quick: .venv/built
	$(BIN)/python benches/compare.py --quick

soak: export REKNIT_TEST_COLD := 1
soak: .venv/built .venv/full .venv-oldest/built
	REKNIT_SIM_SEEDS=200000 cargo test --locked --quiet --package reknit-sim
	$(BIN)/python benches/quiet.py
	$(BIN)/python $(BUILD_SIM)
	REKNIT_CAMPAIGN_KILLS=200 REKNIT_SOAK_FAULTS=1000 REKNIT_SAVE_INSTANTS=100 REKNIT_ADAPTER_KILLS=100 \
		REKNIT_SNAPSHOT_KILLS=100 \
		$(BIN)/pytest -k 'test_campaign or at_any_instant or soak'
	$(ON_GLOO) $(BIN)/pytest tests/recovery/test_recovery.py
	$(ON_SIM) $(BIN)/pytest $(ON_A_DEVICE)
	$(ON_GLOO) .venv-oldest/bin/pytest tests/recovery/test_recovery.py
	.venv-oldest/bin/pytest tests/recovery/test_recovery.py tests/backend/test_layouts.py tests/saving/test_checkpoints.py \
		tests/backend/test_delegated.py tests/frameworks/test_adapters.py tests/snapshots/test_lost_workers.py

# `make -j` runs several at once. An input that fails is left in build/fuzz.
fuzz: $(FUZZ_TARGETS:%=fuzz-%) fuzz-state

$(FUZZ_TARGETS:%=fuzz-%): fuzz-%: fuzzer
	@mkdir -p build/fuzz/$*
	REKNIT_FUZZ=$* target/release/examples/fuzz $(FUZZ_FLAGS) agent/fuzz/seeds/$*

fuzz-state: fuzz-%: .venv/built
	$(INSTALL) --python $(BIN)/python atheris
	@mkdir -p build/fuzz/$*
	$(BIN)/python agent/fuzz/state.py $(FUZZ_FLAGS)

fuzzer:
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/agent/fuzz/instrument \
		cargo build --release --locked --quiet --package reknit-agent --features fuzz --example fuzz

wheel: $(BIN)/uv
	rm -rf dist
	$(BIN)/uv build --quiet --wheel --python $(BIN)/python

$(BIN)/uv:
	@command -v cargo >/dev/null || { echo 'error: Rust is needed to build reknit; see https://rustup.rs'; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/built: $(NATIVE) | $(BIN)/uv
	@echo 'Installing PyTorch and building reknit; the first time takes a few minutes.'
	$(INSTALL) --python $(BIN)/python --group dev --reinstall-package reknit --editable .
	@touch $@

.venv/full: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --group full
	@touch $@

# From Debian, where the machine lacks them. The servers are only unpacked, so that none is started.
TOOLS := g++:g++ ip:iproute2 nft:nftables openssl:openssl tmux:tmux chromium:chromium systemd-analyze:systemd
SERVERS := etcd:etcd-server promtool:prometheus
lacking = $(foreach it,$1,$(if $(shell PATH="$$PATH:/usr/sbin" command -v $(firstword $(subst :, ,$(it)))),,$(lastword $(subst :, ,$(it)))))
.venv/tools: | $(BIN)/uv
	$(if $(strip $(call lacking,$(TOOLS) $(SERVERS))),apt-get update -qq)
	$(if $(strip $(call lacking,$(TOOLS))),apt-get install -qq -y --no-install-recommends $(call lacking,$(TOOLS)) >/dev/null)
	cd .venv && for package in $(call lacking,$(SERVERS)); do \
		apt-get download -qq $$package && dpkg -x $${package}_*.deb debian || exit 1; done
	@touch $@

.venv/cluster/bin/helm: | $(BIN)/uv
	@command -v micromamba >/dev/null || { echo 'error: micromamba is needed, to install Kubernetes and Helm from conda-forge'; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/cluster --channel conda-forge \
		kubernetes-server kubernetes-node kubernetes-client kubernetes-helm

.venv-oldest/built: $(NATIVE) $(shell find shim/python -name '*.py') | $(BIN)/uv
	$(MAKE) wheel
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-oldest
	$(INSTALL) --python .venv-oldest/bin/python 'torch==$(OLDEST_TORCH)' numpy pytest pytest-xdist \
		$(OLDEST_FRAMEWORKS) \
		--reinstall-package reknit dist/*.whl
	@touch $@
