"""Live runs on a real Kubernetes control plane: `make live-gateway`.

`cluster` starts the control plane, and `node` stands in for a kubelet, so that the chart's own Pods run as processes.
`gateways` puts real Envoy before them, and `conversations` talks through it.
"""
