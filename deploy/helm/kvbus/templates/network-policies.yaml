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
---
# The engines' events hold prompt tokens, so only the bridge may reach their ports. Requests, KV transfers and probes
# use other ports, which stay open.
{{- if $pods.isGuess }}
# The pool could not be read, so its selector is a guess. If that is wrong, set pool.matchLabels.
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
    {{- if not $values.enginesIsolated }}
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

{{- if .Values.picker.enabled }}
{{- $name := printf "%s-picker" .Release.Name }}
{{- if and (not $values.gatewayNamespace) (not $values.gatewayPeers) (lookup "apps/v1" "Deployment" .Release.Namespace $name) }}
{{- if not (lookup "networking.k8s.io/v1" "NetworkPolicy" .Release.Namespace $name) }}
{{- fail "the running pickers are about to admit only their gateway; set networkPolicy.gatewayNamespace to its Pods' namespace, or give networkPolicy.gatewayPeers" }}
{{- end }}
{{- end }}
---
# The picker takes no key, and tells its caller how much of a prompt is cached. So only the gateway may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {kvbus/policy: picker}
spec:
  podSelector:
    matchLabels: {app: {{ $name }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9003}, {port: 9090}] # health, and the HTTP routes, which have the token
    - ports: [{port: 9002}]
      from:
        {{- with $values.gatewayPeers }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "gateway.networking.k8s.io/gateway-name" "gateway.envoyproxy.io/owning-gateway-name" }}
        - podSelector:
            matchExpressions: [{key: {{ . }}, operator: Exists}]
          {{- with $values.gatewayNamespace }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
          {{- end }}
        {{- end }}
        {{- end }}
{{- end }}
{{- end }}
