{{/* Refuses a non-empty string that does not match. Takes (name, value, pattern, what is wanted). */}}
{{- define "culvert.check" -}}
{{- $value := index . 1 }}
{{- if and $value (not (regexMatch (printf "^(?:%s)$" (index . 2)) $value)) }}
  {{- fail (printf "%s: %q is not %s" (first .) (regexReplaceAll `[^/]*@` $value "...@") (last .)) }}
{{- end }}
{{- end }}

{{/* The same for each item of a list. */}}
{{- define "culvert.checkEach" -}}
{{- range include "culvert.csv" (index . 1) | splitList "," }}
  {{- include "culvert.check" (list (first $) . (index $ 2) (last $)) }}
{{- end }}
{{- end }}

{{/* Takes (name, value, least seconds, most hours). */}}
{{- define "culvert.checkDuration" -}}
{{- $value := index . 1 }}
{{- include "culvert.check" (list (first .) $value `(?:[0-9]+(?:\.[0-9]+)?(?:h|m|s|ms))+` "a duration in h, m or s, such as 1h or 90s") }}
{{- $seconds := include "culvert.seconds" $value | int64 }}
{{- if or (lt $seconds (index . 2)) (gt $seconds (mul (last .) 3600)) }}
  {{- fail (printf "%s: %q is not from %ds to %dh" (first .) $value (index . 2) (last .)) }}
{{- end }}
{{- end }}

{{/* Takes (prefix of the names, map of numbers, least, most). */}}
{{- define "culvert.checkRange" -}}
{{- range $name, $number := index . 1 }}
  {{- if or (lt (int64 $number) (index $ 2)) (gt (int64 $number) (last $)) }}
    {{- fail (printf "%s%s: %d is not from %d to %d" (first $) $name (int64 $number) (index $ 2) (last $)) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "culvert.validateNumbers" -}}
{{- with .Values }}
  {{- range list
    (list "server." (pick .server "replicas") 1 2147483647)
    (list "server.service." (pick .server.service "port" "nodePort") 0 65535)
    (list "server.listen." .server.listen 1 65535)
    (list "server.listen." (pick .server.listen "tlsFrom") 1024 65435)
    (list "agent." (pick .agent "healthPort") 1024 65535)
    (list "konnectivity.service." .konnectivity.service 0 65535)
    (list "ports." (pick .ports "kubelet") 1 65535)
    (list "ports." (pick .ports "kubeletReadOnly") 0 65535)
    (list "limits." (omit .limits "handshakeTimeout") 1 2147483647)
  }}
    {{- include "culvert.checkRange" . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "culvert.validateSyntax" -}}
{{- $port := `(?:[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])` }}
{{- $octet := `(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])` }}
{{- $v4 := printf `%[1]s(?:\.%[1]s){3}` $octet }}
{{- $v6 := printf `(?:[0-9A-Fa-f]{0,4}:){2,7}(?:[0-9A-Fa-f]{0,4}|%s)` $v4 }}
{{- $ip := printf `%s|%s` $v4 $v6 }}
{{- $cidr := printf `%s/(?:3[0-2]|[12]?[0-9])|%s/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])` $v4 $v6 }}
{{- $object := `[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?` }}
{{- $endpoint := printf `(?:[A-Za-z0-9][-A-Za-z0-9_.]*|\[%s\])(?::%s)?` $v6 $port }}
{{- $path := `(?:/[^\s"#]*)?` }}
{{- $tag := `\w[-\w.]{0,127}` }}
{{- with .Values }}
  {{- include "culvert.check" (list "image.registry" (required "image.registry: must not be empty" .image.registry) (printf `%s(?:/[-a-z0-9_.]+)*/?` $endpoint) "a registry with an optional path, such as registry.example.com/edge") }}
  {{- include "culvert.check" (list "image.tag" .image.tag $tag "an image tag") }}
  {{- include "culvert.checkEach" (list "image.pullSecrets" .image.pullSecrets $object "a Secret's name") }}
  {{- include "culvert.checkEach" (list "server.address" .server.address (printf `%[1]s|%[2]s|wss?://%[1]s%[3]s` $endpoint $v6 $path) "host, host:port, [IPv6]:port or wss://host/path") }}
  {{- include "culvert.checkEach" (list "server.service.loadBalancerSourceRanges" .server.service.loadBalancerSourceRanges $cidr "a CIDR, such as 203.0.113.0/24") }}
  {{- range $side, $values := pick . "server" "agent" }}
    {{- range $label, $_ := pick $values.podLabels "app.kubernetes.io/name" "app.kubernetes.io/component" "culvert.dev/serving" }}
      {{- fail (printf "%s.podLabels: Culvert finds its pods by %s; use another label" $side $label) }}
    {{- end }}
  {{- end }}
  {{- include "culvert.check" (list "server.priorityClassName" .server.priorityClassName $object "a PriorityClass's name") }}
  {{- include "culvert.check" (list "agent.priorityClassName" .agent.priorityClassName $object "a PriorityClass's name") }}
  {{- include "culvert.check" (list "agent.apiServer" .agent.apiServer (printf `(?:https://)?%s%s|%s` $endpoint $path $v6) "host:port or https://host:port") }}
  {{- include "culvert.check" (list "agent.imageTag" .agent.imageTag $tag "an image tag") }}
  {{- include "culvert.check" (list "agent.maxUnavailable" (toString .agent.maxUnavailable | default "0") `[1-9][0-9]*|(?:100|[1-9][0-9]?)%` "a positive number or a percentage from 1% to 100%") }}
  {{- /* The directory is given to the agent's user, so /var/lib by mistake would do harm. */}}
  {{- include "culvert.check" (list "agent.stateHostPath" .agent.stateHostPath `(?:/\w[-\w.]*)*/[-\w.]*culvert[-\w.]*(?:/\w[-\w.]*)*/?` "an absolute path with \"culvert\" in it, such as /var/lib/culvert-agent; the agent becomes the directory's owner") }}
  {{- include "culvert.checkDuration" (list "server.drainTimeout" .server.drainTimeout 0 1) }}
  {{- include "culvert.checkDuration" (list "agent.drainTimeout" .agent.drainTimeout 0 1) }}
  {{- include "culvert.checkDuration" (list "link.resumeWindow" .link.resumeWindow 1 1) }}
  {{- include "culvert.checkDuration" (list "certificates.lifetime" .certificates.lifetime 60 87600) }}
  {{- include "culvert.check" (list "certificates.caSecret" .certificates.caSecret $object "a Secret's name") }}
  {{- include "culvert.checkEach" (list "certificates.revokedNodes" .certificates.revokedNodes (print "(?i)(?:node/)?" $object) "a Node's name") }}
  {{- include "culvert.checkEach" (list "intercept.ports" (include "culvert.portList" .intercept.ports) $port "a port from 1 to 65535") }}
  {{- include "culvert.checkEach" (list "intercept.exclude" .intercept.exclude $cidr "a CIDR, such as 10.244.0.0/16") }}
  {{- include "culvert.checkEach" (list "pods.cidrs" (include "culvert.podRanges" $) $cidr "a CIDR, such as 10.244.0.0/16") }}
  {{- include "culvert.checkEach" (list "dns.aliases" .dns.aliases `[-A-Za-z0-9*]+` "a host name of one word, in which * stands for any text") }}
  {{- include "culvert.check" (list "dns.clusterIP" .dns.clusterIP $ip "an IP address") }}
  {{- include "culvert.checkEach" (list "dns.answer" .dns.answer $ip "an IP address") }}
  {{- include "culvert.checkEach" (list "dns.nodeRange" .dns.nodeRange $cidr "a CIDR, such as 247.0.0.0/8") }}
  {{- include "culvert.checkEach" (list "dns.upstream" .dns.upstream (printf `%s|(?:%s|\[%s\]):%s` $ip $v4 $v6 $port) "IP or IP:port") }}
  {{- include "culvert.check" (list "dns.clusterDomain" .dns.clusterDomain (printf `%s\.?` $object) "a domain name") }}
  {{- include "culvert.check" (list "egress.tlsSecret" .egress.tlsSecret $object "a Secret's name") }}
  {{- include "culvert.checkEach" (list "egress.clients" .egress.clients `[-\w.:@/ ]+` "a certificate's common name") }}
  {{- include "culvert.check" (list "konnectivity.tlsSecret" .konnectivity.tlsSecret $object "a Secret's name") }}
  {{- include "culvert.check" (list "konnectivity.serviceAccount" .konnectivity.serviceAccount (printf `%[1]s/%[1]s` $object) "NAMESPACE/NAME") }}
  {{- include "culvert.check" (list "konnectivity.audience" .konnectivity.audience `[-\w.:/]+` "a token's audience") }}
  {{- range $name, $ports := pick .ports "http" "https" "connect" "localhost" }}
    {{- include "culvert.checkEach" (list (print "ports." $name) (include "culvert.portList" $ports) $port "a port from 1 to 65535") }}
  {{- end }}
  {{- include "culvert.check" (list "agent.caConfigMap" .agent.caConfigMap $object "a ConfigMap's name") }}
  {{- include "culvert.check" (list "ports.existingConfigMap" .ports.existingConfigMap $object "a ConfigMap's name") }}
  {{- range $name, $sources := .allowedSources }}
    {{- include "culvert.checkEach" (list (print "allowedSources." $name) $sources (printf `%s|%s` $cidr $ip) "a CIDR, such as 10.0.0.0/8, or an address") }}
  {{- end }}
  {{- include "culvert.checkDuration" (list "limits.handshakeTimeout" .limits.handshakeTimeout 1 1) }}
{{- end }}
{{- end }}

{{/* Values that are fine alone, but would install something that cannot work. */}}
{{- define "culvert.validateCombinations" -}}
{{- $server := .Values.server }}
{{- $taken := dict }}
{{- range $name, $port := include "culvert.listeners" . | fromJson }}
  {{- if and (ge (int $port) (int $server.listen.tlsFrom)) (lt (int $port) (add $server.listen.tlsFrom 100)) }}
    {{- fail (printf "server.listen.%s: port %v is among the 100 that server.listen.tlsFrom sets aside" $name $port) }}
  {{- end }}
  {{- with get $taken (toString $port) }}
    {{- fail (printf "server.listen.%s: port %v is already server.listen.%s" $name $port .) }}
  {{- end }}
  {{- $_ := set $taken (toString $port) $name }}
  {{- if and (eq $server.kind "Deployment") (lt (int $port) 1024) }}
    {{- fail (printf "server.listen.%s: a Deployment is unprivileged and cannot listen on port %v; set server.service.port for the port that agents dial" $name $port) }}
  {{- else if and (eq $server.kind "DaemonSet") (eq (int $port) (int $.Values.ports.kubelet)) }}
    {{- fail (printf "server.listen.%s: port %v is the kubelet's, and the server shares its host's network" $name $port) }}
  {{- end }}
{{- end }}
{{- if eq (int .Values.agent.healthPort) (int .Values.ports.kubelet) }}
  {{- fail (printf "agent.healthPort: port %v is the kubelet's, and the agent shares its host's network" .Values.agent.healthPort) }}
{{- end }}
{{- if and $server.service.nodePort (eq $server.service.type "ClusterIP") }}
  {{- fail "server.service.nodePort: a ClusterIP Service has none; set server.service.type to NodePort or LoadBalancer" }}
{{- end }}
{{- if and (include "culvert.csv" $server.service.loadBalancerSourceRanges) (ne $server.service.type "LoadBalancer") }}
  {{- fail "server.service.loadBalancerSourceRanges: only a load balancer enforces them; set server.service.type to LoadBalancer" }}
{{- end }}
{{- if and (eq $server.service.externalTrafficPolicy "Local") (eq $server.service.type "ClusterIP") }}
  {{- fail "server.service.externalTrafficPolicy: a ClusterIP Service has none; set server.service.type to NodePort or LoadBalancer" }}
{{- end }}
{{- if and (include "culvert.preloaded" .) (eq .Values.image.pullPolicy "Always") }}
  {{- fail "image.pullPolicy: there is nothing to pull from culvert.dev; set image.registry to where \"make push\" put the images" }}
{{- end }}
{{- if eq $server.kind "Deployment" }}
  {{- if not $server.nodeSelector }}
    {{- fail "server.nodeSelector: a Deployment needs one, or an edge node could drop its edge label, attract the server's pod and read the CA's key; give your cloud nodes a label that kubelets cannot set, such as node-restriction.kubernetes.io/cloud=true, and select that" }}
  {{- end }}
  {{- if and (eq $server.service.type "ClusterIP") (not (include "culvert.csv" $server.address)) }}
    {{- fail "server.address: agents cannot find a Deployment behind a ClusterIP Service; set it, or set server.service.type to NodePort or LoadBalancer" }}
  {{- end }}
{{- end }}
{{- if eq (int .Values.ports.kubeletReadOnly) (int .Values.ports.kubelet) }}
  {{- fail (printf "ports.kubeletReadOnly: port %v is already ports.kubelet" .Values.ports.kubelet) }}
{{- end }}
{{- range $listener, $port := pick (include "culvert.listeners" . | fromJson) "members" "proxy" }}
  {{- range $name, $ports := pick $.Values.ports "kubelet" "kubeletReadOnly" "http" "https" }}
    {{- if include "culvert.portList" $ports | splitList "," | has (toString $port) }}
      {{- fail (printf "server.listen.%s: Service culvert needs port %v for ports.%s; choose another" $listener $port $name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $ranges := dict }}
{{- range include "culvert.csv" .Values.dns.nodeRange | splitList "," }}
  {{- $family := contains ":" . | ternary "IPv6" "IPv4" }}
  {{- if hasKey $ranges $family }}
    {{- fail (printf "dns.nodeRange: %s and %s are both %s; give at most one range of each family" (get $ranges $family) . $family) }}
  {{- end }}
  {{- $_ := set $ranges $family . }}
  {{- if . }}
    {{- include "culvert.validateNodeRange" . }}
  {{- end }}
{{- end }}
{{- include "culvert.validatePods" . }}
{{- include "culvert.validateServerNodes" . }}
{{- include "culvert.validateEgress" . }}
{{- include "culvert.validateKonnectivity" . }}
{{- if .Values.ports.existingConfigMap }}
  {{- range $name, $ports := pick .Values.ports "http" "https" "connect" "localhost" }}
    {{- if include "culvert.csv" $ports }}
      {{- fail (printf "ports.%s: has no effect with ports.existingConfigMap; list the ports in that ConfigMap" $name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* NodeRestriction keeps kubelets from the labels under kubernetes.io and k8s.io, except for some that they report. */}}
{{- define "culvert.validateServerNodes" -}}
{{- $reserved := `^(?:[^/]*\.)?(?:kubernetes|k8s)\.io/` }}
{{- $reported := list
  `(?:[^/]*\.)?(?:kubelet|node)\.kubernetes\.io/.*`
  `kubernetes\.io/(?:hostname|os|arch)`
  `beta\.kubernetes\.io/(?:instance-type|os|arch)`
  `(?:topology|failure-domain\.beta)\.kubernetes\.io/(?:zone|region)`
  | join "|" | printf "^(?:%s)$" }}
{{- $labels := keys .Values.server.nodeSelector | sortAlpha }}
{{- $safe := empty $labels }}
{{- range $labels }}
  {{- $safe = or $safe (and (regexMatch $reserved .) (not (regexMatch $reported .))) }}
{{- end }}
{{- if not $safe }}
  {{- fail (printf "server.nodeSelector: any kubelet can give itself %q, attract the server's pod and read the CA's key; give your cloud nodes a label that kubelets cannot set, such as node-restriction.kubernetes.io/cloud=true, and select that too" $labels) }}
{{- end }}
{{- end }}

{{- define "culvert.validateEgress" -}}
{{- range $name, $value := pick .Values.egress "enabled" "tlsSecret" }}
  {{- if and $value (eq $.Values.server.kind "Deployment") }}
    {{- fail (printf "egress.%s: an apiserver cannot reach a Deployment's pods; set server.kind to DaemonSet" $name) }}
  {{- end }}
{{- end }}
{{- if and .Values.egress.tlsSecret (not (include "culvert.csv" .Values.egress.clients)) }}
  {{- fail "egress.clients: is empty, so egress.tlsSecret would serve nobody; list the common name of the apiserver's client certificate" }}
{{- end }}
{{- end }}

{{- define "culvert.validateKonnectivity" -}}
{{- $server := .Values.server }}
{{- $service := .Values.konnectivity.service }}
{{- if .Values.konnectivity.tlsSecret }}
  {{- if not (include "culvert.since" (list . "1.30")) }}
    {{- fail "konnectivity.tlsSecret: before Kubernetes 1.30 a token names no node, so no stock agent could be admitted" }}
  {{- end }}
  {{- if and $service.nodePort (eq $server.service.type "ClusterIP") }}
    {{- fail "konnectivity.service.nodePort: a ClusterIP Service has none; set server.service.type to NodePort or LoadBalancer" }}
  {{- end }}
  {{- if eq ($service.port | default $server.listen.konnectivity | int) ($server.service.port | default $server.listen.link | int) }}
    {{- fail "konnectivity.service.port: Service culvert-link already has that port for Culvert's own agents" }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "culvert.validatePods" -}}
{{- $find := "it is the controller manager's --cluster-cidr, which this shows under kubeadm: kubectl -n kube-system get configmap kubeadm-config -o yaml | grep podSubnet; if your network plugin has pools of its own, give those, and compare with kubectl get pods -A -o wide" }}
{{- $ranges := include "culvert.podRanges" . | splitList "," | compact }}
{{- if and .Values.pods.enabled (not $ranges) }}
  {{- fail (print "pods.cidrs: is empty, but pods.enabled needs the pod network's range, such as 10.244.0.0/16; " $find) }}
{{- end }}
{{- range $ranges }}
  {{- if include "culvert.special" . }}
    {{- fail (printf "pods.cidrs: %s holds loopback, link-local or multicast addresses, where no pod can be; give the pod network's own range; %s" . $find) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Non-empty if a CIDR overlaps 0.0.0.0/8, loopback, link-local or multicast addresses, or ::/8. */}}
{{- define "culvert.special" -}}
{{- $bits := splitList "/" . | last | atoi }}
{{- /* The first 16 bits decide. Each special range is those and its length. */}}
{{- $start := 0 }}
{{- $special := list (list 0 8) (list 0xfe80 10) (list 0xff00 8) }}
{{- if contains ":" . }}
  {{- $start = splitList ":" . | first | print "0x0" | int }}
{{- else }}
  {{- $octets := splitList "." . }}
  {{- $start = add (mul (first $octets) 256) (index $octets 1) }}
  {{- $special = list (list 0 8) (list 0x7f00 8) (list 0xa9fe 16) (list 0xe000 4) }}
{{- end }}
{{- range $special }}
  {{- $size := 1 }}
  {{- range until (sub 16 (min $bits (last .)) | int) }}{{ $size = mul $size 2 }}{{ end }}
  {{- if eq (div $start $size) (div (first .) $size) }}true{{ end }}
{{- end }}
{{- end }}

{{/* The server refuses the same, but only once it has replaced one that worked. */}}
{{- define "culvert.validateNodeRange" -}}
{{- $bits := splitList "/" . | last | atoi }}
{{- $v6 := contains ":" . }}
{{- $example := ternary "fdc7:f7::/64" "247.0.0.0/8" $v6 }}
{{- if gt $bits (ternary 120 24 $v6) }}
  {{- fail (printf "dns.nodeRange: %s has fewer than 256 addresses; give a larger range, such as %s" . $example) }}
{{- else if or (lt $bits (ternary 7 4 $v6)) (include "culvert.special" .) }}
  {{- fail (printf "dns.nodeRange: %s holds loopback, link-local or multicast addresses, where no node can be; give an unused range, such as %s" . $example) }}
{{- end }}
{{- end }}

{{/* What would cut members off, or what the apiserver would refuse only after other objects had changed. */}}
{{- define "culvert.validateUpgrade" -}}
{{- if and (not .Values.members.enabled) (.Capabilities.APIVersions.Has "culvert.dev/v1alpha1/MemberCluster") }}
  {{- with (lookup "culvert.dev/v1alpha1" "MemberCluster" "" "").items }}
    {{- fail (printf "members.enabled: is off, which would cut off member %s and any others; set it, or first remove those that kubectl get memberclusters lists" (first .).metadata.name) }}
  {{- end }}
{{- end }}
{{- if and .Values.dns.enabled .Values.dns.clusterIP }}
  {{- $present := lookup "v1" "Service" .Release.Namespace "culvert-dns" | dig "spec" "clusterIP" "" }}
  {{- if and $present (ne $present (lower .Values.dns.clusterIP)) }}
    {{- fail (printf "dns.clusterIP: Service culvert-dns has the address %[1]s, which cannot change to %[2]s; set dns.clusterIP=%[1]s" $present .Values.dns.clusterIP) }}
  {{- end }}
{{- end }}
{{- end }}
