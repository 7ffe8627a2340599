{{/* Every interface, as the host of an address. */}}
{{- define "kvbus.everywhere" }}{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}{{ end }}

{{- define "kvbus.busLabel" }}kvbus/bridge: {{ .Values.busLabel | default .Release.Name | quote }}{{ end }}

{{- define "kvbus.secretName" }}{{ .Values.secret.name | default (printf "%s-hash" .Release.Name) }}{{ end }}

{{/* A map of labels or annotations as JSON, with each value as text. `--set` makes a boolean of `true`. */}}
{{- define "kvbus.asText" }}
{{- $texts := dict }}
{{- range $key, $value := . }}{{ $_ := set $texts $key (ternary $value (toJson $value) (kindIs "string" $value)) }}{{ end }}
{{- toJson $texts }}
{{- end }}

{{/* Not empty if the routers check no client's key. A token would then be asked of clients too, so they get none. */}}
{{- define "kvbus.isBehindGateway" }}
{{- if not (or .Values.secret.apiKeysKey (regexMatch `"--api-keys["=]` (toJson .Values.router.args))) }}true{{ end }}
{{- end }}

{{/* A container's variables. It is given the root, the command, and the user's own, which replace any of the same name. */}}
{{- define "kvbus.variables" }}
{{- $given := list }}
{{- range .env }}{{ $given = append $given (trimSuffix "_FILE" .name) }}{{ end }}
{{- $keys := dict "KVBUS_SECRET" .root.Values.secret.key }}
{{- if ne .command "bridge" }}
{{- if or (eq .command "picker") (not (include "kvbus.isBehindGateway" .root)) }}
{{- $_ := set $keys "KVBUS_ROUTER_TOKEN" .root.Values.secret.tokenKey }}
{{- end }}
{{- else if not (has "XDG_STATE_HOME" $given) }}
- {name: XDG_STATE_HOME, value: /var/lib/kvbus}
{{- end }}
{{- range $name, $key := $keys }}
{{- if not (has $name $given) }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {name: {{ include "kvbus.secretName" $.root }}, key: {{ $key }}}
{{- end }}
{{- end }}
{{- with .env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* What the `restricted` Pod Security level asks of a container, and a read-only root. */}}
{{- define "kvbus.securityContext" -}}
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The fields that every Pod of kvbus has. It is given the root and one component's values. */}}
{{- define "kvbus.podFields" -}}
enableServiceLinks: false # they would set variables such as KVBUS_BUS_PORT and VLLM_PORT
{{- $given := pick .values "nodeSelector" "tolerations" | merge (pick .root.Values "imagePullSecrets") }}
{{- range $key, $value := $given }}
{{- if $value }}
{{ $key }}: {{ if eq $key "nodeSelector" }}{{ include "kvbus.asText" $value }}{{ else }}{{ toJson $value }}{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* A map as the keys of a TOML table. Helm's toToml would write whole numbers with a decimal point. */}}
{{- define "kvbus.tomlKeys" }}
{{- range $key, $value := . }}
{{ $key }} = {{ include "kvbus.tomlValue" $value }}
{{- end }}
{{- end }}

{{- define "kvbus.tomlValue" }}
{{- if kindIs "map" . }}
{{- $pairs := list }}
{{- range $key, $value := . }}
{{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "kvbus.tomlValue" $value)) }}
{{- end }}
{{- printf "{%s}" (join ", " $pairs) }}
{{- else }}
{{- toJson . }}
{{- end }}
{{- end }}

{{/* The bridge's [[worker]] tables, with the pool's, as a JSON list. */}}
{{- define "kvbus.workers" }}
{{- $workers := .Values.bridge.workers }}
{{- with .Values.pool }}
{{- if .name }}{{ $workers = prepend $workers (merge (dict "engine" .engine "pool" .name) .settings) }}{{ end }}
{{- end }}
{{- toJson $workers }}
{{- end }}

{{/* The namespaces in which the bridge reads Pods, each with the pools that it reads there, as a JSON map. "" is its own. */}}
{{- define "kvbus.watched" }}
{{- $watched := dict }}
{{- range include "kvbus.workers" . | fromJsonArray }}
{{- if or .pool .pods }}
{{- $namespace := ternary "" (.namespace | default "") (eq (.namespace | default "") $.Release.Namespace) }}
{{- $_ := set $watched $namespace (append (get $watched $namespace | default list) .pool | compact | uniq) }}
{{- end }}
{{- end }}
{{- toJson $watched }}
{{- end }}
