TSX := node --import tsx
NODE_24 := $(CURDIR)/.cache/node-24

.PHONY: build lint test test-node-24 bench stress demo playground cluster dist

build: node_modules
	@node build.mjs

node_modules: package-lock.json
	npm install --no-save --ignore-scripts --no-audit --no-fund
	@touch $@

lint: node_modules
	npx biome check --error-on-warnings
	npx tsc

# ONLY is a pattern for the test files' paths.
test: node_modules
	@node --experimental-vm-modules --disable-warning=ExperimentalWarning node_modules/jest/bin/jest.js $(ONLY)

# Jest, the build and every hub find this Node.js first on PATH.
test-node-24: node_modules $(NODE_24)/bin/node
	@PATH="$(NODE_24)/bin:$$PATH" $(MAKE) --no-print-directory test ONLY='$(or $(ONLY),test/api/)'

$(NODE_24)/bin/node:
	$(or $(shell command -v micromamba),conda) create -qy -p $(NODE_24) --override-channels -c conda-forge nodejs=24

# ONLY names benchmarks, comma-separated. PEER is the path of a yurthub binary to compare with.
bench: build
	@$(TSX) test/bench/run.ts

stress: build
	@$(TSX) test/stress/run.ts

demo: build
	@$(TSX) test/demo/demo.ts

playground: build
	@$(TSX) test/demo/playground.ts

# A cluster for test runs to share, which saves each its start.
cluster: node_modules
	@$(TSX) test/support/keep-cluster.ts

dist: node_modules
	@node build.mjs --tarball
