{{- $values := .Values.networkPolicy }}
{{- if $values.enabled }}
{{- $tables := ternary (include "kvbus.workers" . | fromJsonArray) list .Values.bridge.enabled }}
{{- range $number, $table := $tables }}
{{- $namespace := $table.namespace | default $.Release.Namespace }}
{{- $pods := include "kvbus.enginePods" (dict "root" $ "table" $table "namespace" $namespace) | fromJson }}
{{- if $pods.selector }}
{{- /* Policies add up, so one that allows the other ports would undo the user's own. */}}
{{- if kindIs "invalid" $values.enginesIsolated }}
{{- range (lookup "networking.k8s.io/v1" "NetworkPolicy" $namespace "").items }}
{{- if and (has "Ingress" .spec.policyTypes) (not (dig "labels" "kvbus/policy" "" .metadata)) }}
{{- fail (printf "the NetworkPolicy %s/%s may guard the engines, and the chart's own would open what it closes; set networkPolicy.enginesIsolated=true if any of yours selects their Pods, or else false" $namespace .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- $isElsewhere := ne $namespace $.Release.Namespace }}
{{- $isPolled := and (eq ($table.engine | default "") "trtllm") (not (contains "tcp://" (toJson $table.events))) }}
---
{{- if $isPolled }}
# These engines serve their events, which hold prompt tokens, on the same port as requests. So only the bridge, routers,
# gateways and the engines themselves may reach them. To admit more, add a policy of your own.
{{- else }}
# The engines' events hold prompt tokens, so only the bridge may reach their ports. Requests, KV transfers and probes
# use other ports, which stay open.
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ list $.Release.Name "engines" (and $isElsewhere $.Release.Namespace) (toString $number) | compact | join "-" }}
  {{- if $isElsewhere }}
  namespace: {{ $namespace }}
  {{- end }}
  labels: {kvbus/policy: engines}
spec:
  podSelector: {{ toJson $pods.selector }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: {{ $.Release.Name }}-bridge}
          {{- if $isElsewhere }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          {{- end }}
    {{- if and $isPolled (not $values.enginesIsolated) }}
        - podSelector: {{ toJson $pods.selector }}
        - podSelector:
            matchExpressions: [{key: app, operator: In, values: [{{ $.Release.Name }}-router, {{ $.Release.Name }}-picker]}]
          {{- if $isElsewhere }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          {{- end }}
        {{- $namespaceOfGateways := $values.gatewayNamespace | default (ternary $.Release.Namespace "" $isElsewhere) }}
        {{- include "kvbus.gateways" (dict "gatewayPeers" $values.gatewayPeers "gatewayNamespace" $namespaceOfGateways) | trim | nindent 8 }}
    {{- else if not $values.enginesIsolated }}
    {{- /* Every table's event ports are left out, as two tables may select the same Pod. */}}
    - ports: {{- include "kvbus.allButEventPorts" (dict "root" $ "tables" $tables "serving" $pods.ports) | trim | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}

{{- if .Values.sidecar.enabled }}
{{- $sidecar := .Values.sidecar }}
---
# The engine's events hold prompt tokens, so their ports stay closed. Other engines may reach the rest, for KV transfers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $sidecar.engine }}
  labels: {kvbus/policy: engines}
spec:
  podSelector:
    matchLabels: {app: {{ $sidecar.engine }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ $sidecar.port }}}, {port: 7600}, {port: 7601}, {port: 7610}]
    - from:
        - podSelector:
            matchLabels: { {{- include "kvbus.busLabel" . -}} }
      ports: {{- include "kvbus.allButEventPorts" (dict "root" . "tables" list "serving" list) | trim | nindent 8 }}
{{- end }}

{{- range $command := list "router" "picker" }}
{{- if and (get $.Values $command).enabled (or (eq $command "picker") (include "kvbus.isBehindGateway" $)) }}
{{- $name := printf "%s-%s" $.Release.Name $command }}
{{- if and (not $values.gatewayNamespace) (not $values.gatewayPeers) (lookup "apps/v1" "Deployment" $.Release.Namespace $name) }}
{{- if not (lookup "networking.k8s.io/v1" "NetworkPolicy" $.Release.Namespace $name) }}
{{- fail (printf "the running %ss are about to admit only their gateway; set networkPolicy.gatewayNamespace to its Pods' namespace, or give networkPolicy.gatewayPeers" $command) }}
{{- end }}
{{- end }}
---
# The {{ $command }} takes no key, and tells its caller how much of a prompt is cached. So only the gateway may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {kvbus/policy: {{ $command }}}
spec:
  podSelector:
    matchLabels: {app: {{ $name }}}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $command "picker" }}
    - ports: [{port: 9003}, {port: 9090}] # health, and the HTTP routes, which have the token
    {{- end }}
    - ports: [{port: {{ ternary 9002 8090 (eq $command "picker") }}}]
      from: {{- include "kvbus.gateways" $values | trim | nindent 8 }}
{{- end }}
{{- end }}
{{- end }}
