VERSION ?= $(shell sed -n 's/^appVersion: *"\{0,1\}\([^"]*\).*/\1/p' charts/culvert/Chart.yaml)
# RUN selects end-to-end tests, as go test's -run does.
RUN ?=
# How long "make soak" causes faults, and which.
DURATION ?= 10m
SEED ?= 1

export PATH := $(shell hack/tools.sh path)
IS_ROOT := $(filter 0,$(shell id -u))
# With the same settings, programs, tests and linters share one build of client-go. Git refuses
# a clone that another user owns, and with it Go's stamping of the revision.
export CGO_ENABLED := 0
export GOFLAGS := $(sort $(shell go env GOFLAGS) -trimpath -buildvcs=false)
# The race detector needs a C compiler, which only root can install.
RACE = $(if $(IS_ROOT)$(shell command -v gcc),-race)
LDFLAGS = -s -w -X culvert.dev/culvert/pkg/internal/version.release=$(VERSION)
MODULES := . $(patsubst %/go.mod,%,$(wildcard test/*/go.mod))
E2E := go test -count=1 -v

.NOTPARALLEL:
.PHONY: help demo test test-unit test-e2e test-long soak lint build images manifests bench \
	lab-up lab-shell lab-down clean root lab-tools e2e-tools lab-command

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: lab-tools images lab-command ## Show Culvert at work in a real cluster, then clean up (root)
	@bin/lab demo

ifdef IS_ROOT
test: lab-tools test-unit test-e2e ## Run the unit tests and, as root, the end-to-end tests
else
test: test-unit
	@echo "==> SKIPPED, as they need root: the end-to-end tests, and the unit tests that use the kernel's firewall."
	@test -z "$$CULVERT_NO_SKIP"
endif

test-unit: ## Run the unit tests with the race detector
	@hack/tools.sh helm $(if $(IS_ROOT),test)
	@echo "==> Running the unit tests (the first build with the race detector takes minutes)"
	@test -n "$(RACE)" || { echo "==> SKIPPED, as it needs gcc: the race detector."; test -z "$$CULVERT_NO_SKIP"; }
	CGO_ENABLED=$(if $(RACE),1,0) go test $(RACE) -timeout 20m ./...
	cd test/bench && go test ./...

test-e2e: e2e-tools images ## Run the end-to-end tests; RUN=pattern selects some (root)
	$(E2E) -tags e2e -timeout 45m -run '$(value RUN)' -p 1 ./test/e2e ./test/lab

test-long: e2e-tools images ## Run the end-to-end scenarios that take minutes each (root)
	@hack/tools.sh callers
	$(E2E) -tags e2e,long -timeout 90m -run '^TestLong.*$(value RUN)' -p 1 ./test/e2e ./test/fleet

soak: e2e-tools images ## Check streams through ten minutes of faults; DURATION= and SEED= vary them (root)
	$(E2E) -tags e2e,long -timeout 0 -run '^TestSoak$$' ./test/e2e -soak.duration '$(DURATION)' -soak.seed '$(SEED)'

lint: ## Run go vet and golangci-lint on every module
	@hack/tools.sh lint
	@set -e; for module in $(MODULES); do \
		echo "==> Linting $$module"; \
		(cd $$module && go vet -tags e2e,long ./... && golangci-lint run --config "$(CURDIR)/.golangci.yml" ./...); \
	done

build: ## Build the programs into bin/
	@echo "==> Building $(notdir $(wildcard cmd/*)) $(VERSION) (the first build takes minutes)"
	@go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

images: build ## Build the container images into dist/images/
	@hack/tools.sh images
	@echo "==> Building the images"
	@go run ./hack/images --version '$(VERSION)'

manifests: ## Regenerate config/ from the chart
	@hack/tools.sh helm
	hack/manifests.sh

bench: lab-tools ## Run the benchmarks; BENCH=flags passes flags (root)
	@hack/tools.sh bench
	cd test/bench && go run . $(BENCH)

lab-up: lab-tools lab-command ## Start the test cluster and leave it running (root)
	@bin/lab up
	@echo '"make lab-shell" gives a shell with kubectl and helm; "make lab-down" removes the cluster.'

lab-shell: root lab-command ## Open a shell with kubectl and helm in the test cluster
	@bin/lab shell

lab-down: root lab-command ## Remove the test cluster
	@bin/lab down

clean: ## Remove what was built
	rm -rf bin dist

root:
	@test -n "$(IS_ROOT)" || { echo 'This needs root, for network namespaces and kubelets: sudo env "PATH=$$PATH" make $(MAKECMDGOALS)' >&2; exit 1; }

lab-tools: root
	@hack/tools.sh lab

e2e-tools: lab-tools
	@hack/tools.sh e2e

lab-command:
	@go build -o bin/lab ./test/lab/cmd/lab
