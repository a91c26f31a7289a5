TSX := node --import tsx

.PHONY: build lint test bench stress demo playground cluster dist image manifests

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

# Both carry their own Node.js. ARCH is amd64 or arm64, and IMAGE the image's name. See docs/development.md.
dist image: node_modules
	@node build.mjs --package
	@$(TSX) packaging/pack.ts $@

# Writes the plain manifests in config/ from the chart.
manifests: node_modules
	@$(TSX) test/support/write-manifests.ts
