{{/* A selector as kubectl takes it, such as "app in (a,b),!old", as a JSON LabelSelector. */}}
{{- define "kvbus.labelSelector" }}
{{- $labels := dict }}
{{- $expressions := list }}
{{- range regexFindAll `[^,(]+(\([^)]*\))?` (trim .) -1 }}
{{- $term := trim . }}
{{- $key := regexFind `[\w./-]+` $term }}
{{- $value := regexReplaceAll `^[^=]*=+` $term "" | trim }}
{{- if contains "(" $term }}
{{- $values := regexFind `\(.*` $term | trimAll "()" | nospace | splitList "," }}
{{- $operator := ternary "NotIn" "In" (regexMatch `\snotin\s*\(` $term) }}
{{- $expressions = append $expressions (dict "key" $key "operator" $operator "values" $values) }}
{{- else if contains "!=" $term }}
{{- $expressions = append $expressions (dict "key" $key "operator" "NotIn" "values" (list $value)) }}
{{- else if contains "=" $term }}
{{- $_ := set $labels $key $value }}
{{- else }}
{{- $expressions = append $expressions (dict "key" $key "operator" (ternary "DoesNotExist" "Exists" (hasPrefix "!" $term))) }}
{{- end }}
{{- end }}
{{- toJson (dict "matchLabels" $labels "matchExpressions" $expressions) }}
{{- end }}

{{/* The Pods of a [[worker]] table, as JSON: their `selector`, if it can be known, and their serving `ports`.
It is given the root, the table and its namespace. */}}
{{- define "kvbus.enginePods" }}
{{- $table := .table }}
{{- $pool := .root.Values.pool }}
{{- $found := dict "ports" list }}
{{- if $table.pods }}
{{- $_ := set $found "selector" (include "kvbus.labelSelector" $table.pods | fromJson) }}
{{- $_ := set $found "ports" (ternary $table.port (list $table.port) (kindIs "slice" $table.port)) }}
{{- else if $table.pool }}
{{- $labels := ternary (include "kvbus.asText" $pool.matchLabels | fromJson) dict (eq $table.pool $pool.name) }}
{{- $_ := set $found "ports" $pool.targetPorts }}
{{- if and (not $labels) (.root.Capabilities.APIVersions.Has "inference.networking.k8s.io/v1") }}
{{- with lookup "inference.networking.k8s.io/v1" "InferencePool" .namespace $table.pool }}
{{- $labels = .spec.selector.matchLabels }}
{{- $_ := set $found "ports" list }}
{{- range .spec.targetPorts }}{{ $_ := set $found "ports" (append $found.ports .number) }}{{ end }}
{{- end }}
{{- end }}
{{- with $labels }}{{ $_ := set $found "selector" (dict "matchLabels" .) }}{{ end }}
{{- else if $table.url }}
{{- $host := (urlParse $table.url).hostname | splitList "." }}
{{- if or (eq (len $host) 1) (eq (first (rest $host)) .namespace) }}
{{- with lookup "v1" "Service" .namespace (first $host) | dig "spec" "selector" dict }}
{{- $_ := set $found "selector" (dict "matchLabels" .) }}
{{- end }}
{{- end }}
{{- end }}
{{- $given := .root.Values.networkPolicy.enginePods }}
{{- if and (not $found.selector) $given (ne $given "none") }}
{{- $_ := set $found "selector" (include "kvbus.labelSelector" $given | fromJson) }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* The gateways' Pods, as a rule's `from`. It is given the values under networkPolicy. */}}
{{- define "kvbus.gateways" }}
{{- with .gatewayPeers }}
{{- toYaml . }}
{{- else }}
{{- range $label := list "gateway.networking.k8s.io/gateway-name" "gateway.envoyproxy.io/owning-gateway-name" }}
- podSelector:
    matchExpressions: [{key: {{ $label }}, operator: Exists}]
  {{- with $.gatewayNamespace }}
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Every port but those of KV events, as a rule's `ports`. A policy cannot deny a port, only allow the others.
It is given the root, the engines' [[worker]] tables, and their serving ports. */}}
{{- define "kvbus.allButEventPorts" }}
{{- $range := .root.Values.networkPolicy.eventPorts }}
{{- $closed := untilStep (int $range.first) (int (add1 $range.last)) 1 }}
{{- range $table := .tables }}
{{- $count := mul ($table.ranks | default 1) (max 1 (len $.serving)) }}
{{- range $endpoint := regexFindAll `[0-9]+"?(,|\]|$)` (toJson (list $table.events $table.replay)) -1 }}
{{- $port := regexFind "[0-9]+" $endpoint | int }}
{{- $closed = concat $closed (untilStep $port (int (add $port $count)) 1) }}
{{- end }}
{{- end }}
{{- /* Helm sorts only text. */}}
{{- $padded := list "65536" }}
{{- range $closed }}{{ $padded = append $padded (printf "%05d" .) }}{{ end }}
{{- /* A network plugin that ignores endPort must still let requests in. */}}
{{- range .serving }}
- {port: {{ int . }}}
{{- end }}
{{- $next := 1 }}
{{- range $padded | uniq | sortAlpha }}
{{- if gt (atoi .) $next }}
- {port: {{ $next }}, endPort: {{ sub (atoi .) 1 }}}
{{- end }}
{{- $next = add1 (atoi .) }}
{{- end }}
- {protocol: UDP}
{{- end }}
