# Scales the Deployment of one model's engines with KEDA, by the metrics of kvbus's routers or pickers.
# Put in your Deployment, your model and your Prometheus.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: engines
spec:
  scaleTargetRef:
    name: engines
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          # A Pod that is removed takes its cache with it, so shrink late and slowly.
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    - type: prometheus
      name: saturation
      metricType: Value  # the gauge is already an average over the workers
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Every router sees the same engines, so the routers' figures must not be added up.
        query: max(avg_over_time(kvbus_router_saturation{model="org/model", role="aggregated"}[1m]))
        threshold: "0.7"
