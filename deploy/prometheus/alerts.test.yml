# For `promtool test rules`, which `make check-deploy PART=alerts` runs.
rule_files: [alerts.yml]
tests:
  - name: a bridge stops answering, and so does a target that never was one
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="bridge"}', values: 1x4 0x120}
      - {series: 'up{job="pods", instance="other"}', values: 1x4 0x120}
      - {series: 'kvbus_bridge_engine_up{job="pods", instance="bridge", name="a"}', values: 1x4 stale}
      - {series: 'kvbus_bridge_engine_up{job="pods", instance="bridge", name="b"}', values: 1x4 stale}
    alert_rule_test:
      - {alertname: KvbusBridgeGone, eval_time: 6m}
      - alertname: KvbusBridgeGone
        eval_time: 8m
        exp_alerts: &down
          - exp_labels: {severity: critical, job: pods, instance: bridge}
            exp_annotations: &gone
              summary: A bridge of the job pods is gone, so its engines' caches are unknown.
      - {alertname: KvbusBridgeGone, eval_time: 2h, exp_alerts: *down}

  - name: the only bridge leaves service discovery
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="bridge"}', values: 1x4 stale}
      - {series: 'kvbus_bridge_engine_up{job="pods", instance="bridge", name="a"}', values: 1x4 stale}
    alert_rule_test:
      - alertname: KvbusBridgeGone
        eval_time: 8m
        exp_alerts:
          - {exp_labels: {severity: critical, job: pods}, exp_annotations: *gone}

  - name: a bridge comes back at another address, and later its engines are scaled to zero
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="old"}', values: 1x4 stale}
      - {series: 'kvbus_bridge_engine_up{job="pods", instance="old", name="a"}', values: 1x4 stale}
      - {series: 'up{job="pods", instance="new"}', values: _x6 1x30}
      - {series: 'kvbus_bridge_engine_up{job="pods", instance="new", name="a"}', values: _x6 1x4 stale}
    alert_rule_test:
      - {alertname: KvbusBridgeGone, eval_time: 8m}
      - {alertname: KvbusBridgeGone, eval_time: 30m}

  - name: routers use a worker that no bridge reports, but not one that has left
    interval: 1m
    input_series:
      - {series: 'kvbus_router_worker_usable{instance="1", worker="a", state="unheard"}', values: 1x10}
      - {series: 'kvbus_router_worker_usable{instance="2", worker="a", state="unheard"}', values: 1x10}
      - {series: 'kvbus_router_worker_usable{instance="1", worker="left", state="unheard"}', values: 0x10}
      - {series: 'kvbus_router_worker_usable{instance="1", worker="b", state="live"}', values: 1x10}
    alert_rule_test:
      - alertname: KvbusWorkerUnheard
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations: {summary: "a takes requests, but no bridge reports its cache."}
