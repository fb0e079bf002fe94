# Each target makes the virtual environment that it needs.
PYTHON ?= python3
PYTEST_FLAGS ?=
# Tests often wait for daemons, so it takes three at once to keep two cores busy. 0 runs them in one process.
TEST_WORKERS ?= 3
BENCH_FLAGS ?= --write-docs
EXAMPLE_FLAGS ?=
SEED ?= 1
# cuda, cuda12 or tpu: the extra that drives this machine's accelerator.
ACCELERATOR ?= cuda

DEV := .venv/bin
PEERS := .venv-peers/bin
PROTOC := .venv-protoc/bin
HARDWARE := .venv-$(ACCELERATOR)/bin
TOOLS := .venv-tools
PYTEST := pytest --numprocesses $(TEST_WORKERS) --dist loadfile
RESILIENCE_TESTS := tests/server/backup tests/server/durability tests/faults tests/fuzz tests/limits tests/pairs tests/security tests/simulation
DAEMON_TESTS := $(addprefix tests/server/,cli cluster daemon devices registry rounds rpc status) tests/docs
SUITES_APART := tests/integration tests/conda tests/cuda tests/platforms
CONDA := .venv-conda
CONTROL_PLANE := .venv-kubernetes
LME4 := build/lme4
DEV_EXTRAS := xla,examples,test,lint
PEER_EXTRAS := xla,torch,keras,tensorflow,ray,framework-examples,training-tools,integration,bench
TORCHREC_NEEDS := iopath pyre-extensions tensordict torchmetrics
TORCHFT_NEEDS := $(patsubst %,opentelemetry-%==1.39.0,api sdk exporter-otlp-proto-http)
HARDWARE_EXTRAS := $(ACCELERATOR),torch,test

.PHONY: help demo test test-daemons test-resilience test-long test-integration test-hardware lint stubs references bench clean
.PHONY: bench-loss test-conda test-platforms example-diloco example-fedavgm example-recommender example-stream

help: ## List the targets.
	@grep -E '^[a-z-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 20

demo: .venv/installed ## Train a network on two daemons with emulated TPUs.
	$(DEV)/python examples/digits.py

example-diloco: .venv-peers/installed ## Fine-tune distilgpt2 with DiLoCo.
	$(PEERS)/python -m examples.diloco $(EXAMPLE_FLAGS)

example-fedavgm: .venv-peers/installed ## Learn digits by federated averaging with server momentum.
	$(PEERS)/python -m examples.fedavgm $(EXAMPLE_FLAGS)

example-recommender: .venv-peers/installed ## Train a recommender on sharded tables.
example-recommender: $(if $(filter --csv% --lme4%,$(EXAMPLE_FLAGS)),,$(LME4)/installed)
	$(PEERS)/python -m examples.recommender $(EXAMPLE_FLAGS)

example-stream: .venv-peers/installed ## Train a table with keys on a stream, while a follower serves from it.
	$(PEERS)/python -m examples.stream $(EXAMPLE_FLAGS)

test: .venv/installed ## Run the quick tests: the client, the runtime and TensorFlow's ops. They need no framework.
	$(DEV)/$(PYTEST) $(addprefix --ignore ,$(SUITES_APART) $(DAEMON_TESTS) $(RESILIENCE_TESTS)) $(PYTEST_FLAGS)

test-daemons: .venv/installed ## Run the tests that start many processes: commands, clusters, devices, rounds and monitoring.
	$(DEV)/$(PYTEST) $(DAEMON_TESTS) $(PYTEST_FLAGS)

test-resilience: .venv/installed ## Run the tests of crashes, credentials, limits and bad input.
	$(DEV)/$(PYTEST) $(RESILIENCE_TESTS) $(PYTEST_FLAGS)

test-long: .venv/installed ## Run the long forms of those: 10,000 seeds, 200 kills, power cuts, ten-minute fuzzers, overload and a soak.
	$(DEV)/python -m tests.simulation --seed 0 --seeds 10000
	$(DEV)/python -m tests.faults --kills 200 --dropped-replies 1000 --seed $(SEED)
	$(DEV)/python -m tests.faults --kills 50 --dropped-replies 250 --seed $(SEED) --tls
	for seconds in 1 0; do $(DEV)/python -m tests.server.durability.power_loss --sync-interval $$seconds --seed $(SEED) || exit 1; done
	for seconds in 1 0; do $(DEV)/python -m tests.server.durability.power_loss --sync-interval $$seconds --seed $(SEED) --large --tries 20 || exit 1; done
	for target in rpcs lanes encrypted_lanes graphs files; do $(DEV)/python -m tests.fuzz $$target --seconds 600 || exit 1; done
	$(DEV)/python -m tests.limits overload
	$(DEV)/python -m tests.limits soak

test-integration: .venv-peers/installed .venv-flower/installed $(TOOLS)/installed ## Run the tests against TensorFlow, PyTorch and other peers.
	sh scripts/install_debian.sh
	PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" $(PEERS)/$(PYTEST) tests/integration $(PYTEST_FLAGS)

test-conda: $(CONDA)/installed ## Run on conda-forge's newest Python, and compile the GPU's programs for an H100.
	$(CONDA)/bin/$(PYTEST) tests/conda tests/cuda $(PYTEST_FLAGS)

test-platforms: .venv-peers/installed $(CONTROL_PLANE)/installed ## Build and run the image, and apply the manifests to a kube-apiserver.
	sh scripts/install_debian.sh buildah:buildah debootstrap:debootstrap ip:iproute2
	PATH="$(CURDIR)/$(CONTROL_PLANE)/bin:$$PATH:/usr/sbin" $(PEERS)/pytest tests/platforms $(PYTEST_FLAGS)

test-hardware: .venv-$(ACCELERATOR)/installed ## Run the tests and the benchmark that need a real GPU or TPU.
	$(HARDWARE)/python -m tests.hardware $(ACCELERATOR) $(PYTEST_FLAGS)
	$(if $(filter cuda%,$(ACCELERATOR)),$(HARDWARE)/python -m benchmarks.gpu)

lint: .venv/installed .venv-protoc/installed ## Check style, types, imports, stubs and references.
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports --no-cache
	$(PROTOC)/python scripts/generate_stubs.py --check
	$(DEV)/python scripts/generate_references.py --check
	$(DEV)/python scripts/generate_prometheus_rule.py --check

stubs: .venv-protoc/installed ## Regenerate the protobuf stubs.
	$(PROTOC)/python scripts/generate_stubs.py

references: .venv/installed ## Regenerate the parts of the docs that come from the code, and the PrometheusRule.
	$(DEV)/python scripts/generate_references.py
	$(DEV)/python scripts/generate_prometheus_rule.py

bench: .venv-peers/installed .venv-flower/installed .venv-torchft/installed ## Measure momentumd beside its peers, and rewrite docs/performance.md.
	$(PEERS)/python -m benchmarks $(BENCH_FLAGS)

bench-loss: .venv-peers/installed ## Train a small transformer with each compression, and rewrite docs/thin-links.md.
	$(PEERS)/python -m benchmarks.diloco_loss $(BENCH_FLAGS)

clean: ## Remove the virtual environments.
	rm -rf .venv .venv-*

# uv downloads and compiles in parallel, but does not read pip's settings. So pip fetches $(2), which it may have in a
# local build, and takes over where uv cannot reach an index. $(3) comes without its dependencies.
define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile uv $(2) $(3)
	$(@D)/bin/uv pip install --quiet --compile-bytecode --python $(@D) $(1) $(2) || $(@D)/bin/pip install --quiet $(1) $(2)
	$(@D)/bin/python -m compileall -q protos common client server
	touch $@
endef

.venv/installed: pyproject.toml
	$(call install,-e '.[$(DEV_EXTRAS)]')

# The peers that the published figures were measured against. TorchRec asks for the FBGEMM that needs CUDA.
.venv-peers/installed: pyproject.toml
	$(call install,'tensorflow==2.22.*' $(TORCHREC_NEEDS) -e '.[$(PEER_EXTRAS)]',torch==2.13.0 fbgemm-gpu-cpu==1.8.0,torchrec==1.8.0)

# Apart, since Flower needs an older protobuf than the other peers have.
.venv-flower/installed:
	$(call install,flwr==1.42.0 psutil)

# Apart, since torchft's OpenTelemetry needs an older protobuf too.
.venv-torchft/installed:
	$(call install,torchft==0.2.0 $(TORCHFT_NEEDS) numpy psutil,torch==2.13.0)

# Only unpacked, so it takes neither root nor R.
$(LME4)/installed:
	mkdir -p $(@D)
	cd $(@D) && apt-get download r-cran-lme4 && dpkg-deb --extract r-cran-lme4_*.deb . && rm r-cran-lme4_*.deb
	touch $@

.venv-$(ACCELERATOR)/installed: pyproject.toml
	$(call install,-e '.[$(HARDWARE_EXTRAS)]')

# The oldest gRPC and protobuf that we support.
.venv-protoc/installed:
	$(call install,grpcio-tools==1.71.0)

# JAX's CUDA plugin and NVIDIA's compiler, without the libraries that only running takes.
$(CONDA)/installed: pyproject.toml .venv/installed
	sh scripts/install_conda.sh $(@D) python
	$(DEV)/uv pip install --quiet --compile-bytecode --python $(@D) -e '.[xla,test]' 'jax[cuda13-local]' nvidia-cuda-nvcc
	touch $@

$(CONTROL_PLANE)/installed:
	sh scripts/install_conda.sh $(@D) etcd kubernetes-client kubernetes-server
	touch $@

$(TOOLS)/installed: scripts/install_tools.sh
	sh scripts/install_tools.sh $(TOOLS)
	touch $@
