# Needs docker-compose, hadolint, kubernetes-validate and systemd-analyze on PATH, but no Docker engine or cluster.
.PHONY: check-deploy

check-deploy: setup
	hadolint deploy/Dockerfile
	KVBUS_SECRET=unused docker-compose -f deploy/compose.yaml config --quiet
	kubernetes-validate --strict deploy/kubernetes/*.yaml
	sed 's|/opt/kvbus|$(CURDIR)/.venv|' deploy/systemd/kvbus-bridge.service > build/kvbus-bridge.service
	systemd-analyze verify --recursive-errors=no build/kvbus-bridge.service
