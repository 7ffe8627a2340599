"""Live runs on a real Kubernetes control plane: `make check-helm` and `make live-gateway`.

`cluster` starts the control plane, and `node` stands in for a kubelet, so that the chart's own Pods run as processes.
`gateways` puts real Envoy before them, and `traffic` holds conversations through it.
"""
