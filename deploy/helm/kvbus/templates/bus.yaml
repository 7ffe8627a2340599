# The one DNS name by which consumers find every bridge.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-bus
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a bridge says for itself whether its workers are live
  selector: { {{- include "kvbus.busLabel" . -}} }
  ports:
    - {name: updates, port: 7600}
    - {name: snapshots, port: 7601}
    - {name: metrics, port: 7610}
