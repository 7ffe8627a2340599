# `kvbus doctor` finds the cause of each. See docs/guides/operate.md.
groups:
  - name: kvbus
    rules:
      # A bridge that is gone has no metrics, so this looks for the targets that lately had a bridge's. The first
      # part finds a target that is down, and the second a job that has lost all its targets.
      - alert: KvbusBridgeGone
        expr: >-
          (up == 0 and on (job, instance) last_over_time(kvbus_bridge_engine_up[1d]))
          or (group by (job) (last_over_time(kvbus_bridge_engine_up[1d])) unless on (job) up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A bridge of the job {{ $labels.job }} is gone, so its engines' caches are unknown."
      # The routers' view of the same fault, which holds even if Prometheus never scraped the bridge.
      - alert: KvbusWorkerUnheard
        expr: max by (worker) (kvbus_router_worker_usable{state="unheard"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} takes requests, but no bridge reports its cache."
      - alert: KvbusEngineNotFound
        expr: kvbus_bridge_engine_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} cannot be reached, or has its events off."
      - alert: KvbusWorkerNotLive
        expr: kvbus_bridge_worker_live == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} matches nothing, as it is not live."
      - alert: KvbusCannotDecode
        expr: increase(kvbus_bridge_undecodable_total[10m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} sends events that its plugin cannot decode."
      - alert: KvbusLosingEvents
        expr: increase(kvbus_bridge_losses_total[30m]) > 2
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps losing events."
      - alert: KvbusBridgeBehind
        expr: kvbus_bridge_lag_seconds > 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The bridge cannot keep up with {{ $labels.worker }}."
      - alert: KvbusUnknownScopes
        expr: kvbus_bridge_unscoped_blocks > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.worker }} holds blocks of an unknown adapter or salt."
      - alert: KvbusRouterHasNoBus
        expr: kvbus_router_index_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot follow the bus."
      - alert: KvbusPredictionsWrong
        expr: sum by (worker) (rate(kvbus_router_comparisons_total{verdict!="agrees"}[10m])) / sum by (worker) (rate(kvbus_router_comparisons_total[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the predictions for {{ $labels.worker }} differ from its reports."
