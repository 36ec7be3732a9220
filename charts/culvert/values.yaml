# Wherever a list of addresses, ports or names is expected, one item or a
# comma-separated string works too. Numbers and booleans may be quoted. A key left
# empty has its default, except resources, tolerations and priorityClassName, which then have none.

# Which nodes are edge nodes, in the syntax of `kubectl get nodes -l`. They get
# an agent and are reached through it; all others are reached directly.
# For "all but these": "!node-role.kubernetes.io/control-plane,site notin (hq)".
# Here a comma means "and", and a list of selectors means "or".
edgeSelector: openyurt.io/is-edge-worker=true

image:
  # Images are REGISTRY/culvert-server:TAG and REGISTRY/culvert-agent:TAG.
  # Nodes never pull from culvert.dev, which only names images that you load on them.
  registry: culvert.dev
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent # Always, IfNotPresent or Never
  # Names of Secrets in the release's namespace.
  pullSecrets: []

server:
  # Where agents dial: host, host:port, [IPv6]:port or wss://host/path.
  # Empty: the address of Service culvert-link if it is a LoadBalancer, else
  # those of the servers' hosts, and the host that nodes join the cluster by.
  address: []
  # DaemonSet: beside each apiserver, on the host's network.
  # Deployment: unprivileged, on cloud nodes, with no interception.
  kind: DaemonSet
  # For a Deployment only. Each replica needs a node of its own.
  replicas: 1
  # Empty: the control-plane nodes. A Deployment needs it set. The server can
  # read the CA's key, so one label must be out of a kubelet's reach,
  # such as one under node-restriction.kubernetes.io/.
  nodeSelector: {}
  # Empty: a DaemonSet tolerates every taint, a Deployment none.
  tolerations: []
  # Service culvert-link, the only one that is ever exposed.
  service:
    type: ClusterIP # ClusterIP, NodePort or LoadBalancer
    # 0: the same as listen.link.
    port: 0
    # 0: Kubernetes chooses.
    nodePort: 0
    annotations: {} # such as a load balancer's settings
    # CIDRs that may reach a LoadBalancer. Empty: all.
    loadBalancerSourceRanges: []
    # Cluster, or Local to keep agents' addresses. Read docs/install.md on load balancers first.
    externalTrafficPolicy: Cluster
  # The ports that the server listens on.
  listen:
    link: 10262 # agents and other replicas
    name: 10263 # the kubelet, by name
    http: 10264 # plain HTTP, by name
    proxy: 10293 # an HTTP proxy for callers with a token
    metrics: 10265 # /metrics, /healthz, /readyz, /links, /replica
    loopback: 10291 # kubectl culvert connect, on 127.0.0.1 only
    members: 10292 # only with members.enabled
    dns: 10253
    address: 10290 # intercepted connections
    tlsFrom: 10300 # the first of 100, for ports.https by name
    connect: 8131 # only with egress.tlsSecret
    konnectivity: 8132 # only with konnectivity.tlsSecret
  # One JSON line for each stream, on standard output.
  auditLog: false
  priorityClassName: system-cluster-critical # of the server's pods
  podLabels: {} # added to the server's pods
  podAnnotations: {} # likewise
  # Where SELinux enforces, {type: spc_t} lets the server use its host paths.
  seLinuxOptions: {}
  # The requests suit 1,000 nodes and the limit 10,000 (docs/sizing.md). GOMEMLIMIT is three quarters of the limit.
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
    limits:
      memory: 2Gi
  extraArgs: [] # more flags for culvert-server

agent:
  # The apiserver as edge nodes reach it: host:port or https://host:port.
  # Empty: the address in kube-public/cluster-info, or else the `kubernetes` Service.
  apiServer: ""
  # Container environment, such as HTTPS_PROXY and NO_PROXY.
  extraEnv: []
  # A ConfigMap of PEM files: private CAs of an ingress or a proxy that ends TLS.
  # They have no say in the link's own mutual TLS.
  caConfigMap: ""
  # A directory of the agent's own on each edge node, such as
  # /var/lib/culvert-agent, where its key and certificate outlive the pod.
  # Empty: each new pod asks for a new certificate.
  stateHostPath: ""
  # For agents that run outside a pod: lets kubelets' credentials read ConfigMap culvert-info
  # and link through the apiserver, and keeps the pod off nodes labelled culvert.dev/agent=external.
  allowExternal: false
  # /healthz, /readyz and /metrics, on the node's loopback.
  healthPort: 10266
  # Holds the agents at another version than the server. Empty: image.tag.
  imageTag: ""
  # Offline nodes count as unavailable, so a rollout stalls once there are this many.
  maxUnavailable: 100%
  # Every taint, so that each edge node gets an agent.
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical # of the agent's pods
  podLabels: {} # added to the agent's pods
  podAnnotations: {} # likewise
  # Where SELinux enforces, {type: spc_t} lets the agent use stateHostPath.
  seLinuxOptions: {}
  # GOMEMLIMIT is three quarters of the limit.
  resources:
    requests:
      cpu: 10m
      memory: 32Mi
    limits:
      memory: 64Mi
  extraArgs: [] # more flags for culvert-agent

link:
  # Whether agents link through the apiserver, which needs no further open port.
  # auto: while they cannot reach the link port. Or always, or never.
  viaAPIServer: auto

certificates:
  # From 1m to 87600h. Units are h, m and s, or whole days, as in 30d.
  lifetime: 720h
  # auto, or manual to leave it to `kubectl certificate approve`.
  approval: auto
  # Your own CA: a kubernetes.io/tls Secret in the release's namespace, which
  # Culvert only reads. Empty: Culvert makes and rotates Secret culvert-ca.
  caSecret: ""
  # Nodes that get no certificate and no link.
  revokedNodes: []

# For the Prometheus Operator and Grafana; see docs/monitoring.md.
monitoring:
  # Makes a ServiceMonitor for the servers, and Service culvert-metrics. Needs the operator's CRDs.
  serviceMonitor: false
  # Makes a PrometheusRule. Needs the operator's CRDs.
  alerts: false
  # Makes ConfigMap culvert-dashboard, labelled for Grafana's sidecar.
  dashboard: false
  # Labels by which your Prometheus selects these, such as release: kube-prometheus-stack.
  labels: {}

# By-address mode: NAT rules on the server's hosts.
intercept:
  enabled: true # false: the server needs no privilege
  # auto; nft or legacy, the two kinds of iptables; or native, for nftables alone.
  backend: auto
  # An edge node's real address leads only to its kubelet. These listed ports are taken
  # there too, at every door, and so from any other machine that has the address.
  ports: []
  # CIDRs in which no address is taken for an edge node's, such as your cloud's network.
  # Cloud nodes' pod ranges, and those in the routes of the server's host, count without it.
  exclude: []

# By-name mode: Service culvert-dns answers for node names.
dns:
  enabled: true # false: no Service culvert-dns
  # Pins the address of Service culvert-dns, so that it outlives a reinstall. It must be the present one, if there is one.
  clusterIP: ""
  # What edge nodes' names resolve to. Empty: Service culvert, and before that,
  # on a host where the server intercepts, the node's own address in nodeRange.
  answer: []
  # CIDRs that nothing else uses, at most one of each family. Empty: 247.0.0.0/8 and fdc7:f7::/64.
  nodeRange: []
  # The one-word Hostname addresses that may stand for their nodes, such as "till-*".
  # Any node can claim a name that matches. Empty: a node has only its own name.
  aliases: []
  # Where other names go: IP or IP:port. Empty: the cluster's DNS Service,
  # else the host's resolvers.
  upstream: []
  clusterDomain: cluster.local # the cluster's DNS domain
  # Also writes the records to ConfigMap yurt-tunnel-nodes, for yurt-tunnel's CoreDNS.
  yurtTunnelNodes: false

# For an apiserver's egress selector. Read docs/egress.md first: webhooks will depend on the server.
egress:
  # Serves /run/culvert/connect.sock and /run/culvert/grpc.sock on the server's hosts.
  enabled: false
  # Serves HTTPConnect over mutual TLS on server.listen.connect, with or without the sockets.
  # A Secret in the release's namespace with tls.crt, tls.key and the clients' ca.crt.
  tlsSecret: ""
  # The common names that it serves. They can dial whatever the server's host can.
  clients: [kube-apiserver-kubelet-client]

# Stock konnectivity agents, beside Culvert's own; see docs/migrating.md. Needs Kubernetes 1.30.
konnectivity:
  # Turns it on: a kubernetes.io/tls Secret in the release's namespace, whose certificate those
  # agents trust. Culvert's agent then keeps off nodes labelled culvert.dev/agent=konnectivity.
  tlsSecret: ""
  # Whose tokens they show, as NAMESPACE/NAME.
  serviceAccount: kube-system/konnectivity-agent
  audience: system:konnectivity-server # of those tokens
  # Their port on Service culvert-link, as in server.service.
  service:
    port: 0
    nodePort: 0

# Whole clusters behind NAT, reached through the same tunnel; see docs/member-clusters.md.
members:
  # Installs the resource MemberCluster, lets those clusters join at the link port,
  # and serves HTTP CONNECT to them on Service culvert, at server.listen.members.
  enabled: false

# The ports of edge nodes that can be reached. Apart from the kubelet's two, a
# change applies without a restart.
ports:
  kubelet: 10250 # the kubelet's TLS port
  # The kubelet's unauthenticated plain-HTTP port, usually 10255. 0: not carried.
  # Like the two lists below, it serves only callers with a token or in allowedSources.
  kubeletReadOnly: 0
  http: []
  https: []
  # For `kubectl culvert connect` alone, such as 22. No other caller reaches these.
  connect: []
  # Those of the above that the agent dials on its node's loopback.
  localhost: []
  # Reads the four lists from a ConfigMap of yours in the release's namespace
  # instead, such as yurt-tunnel-server-cfg.
  existingConfigMap: ""

# Who may call the server, as CIDRs or addresses. Its own host always may, and so
# may callers with a token, at the proxy. The link port is open to all, since it
# demands a client certificate.
allowedSources:
  # These reach every listed port of nodes, and members' Services. Empty: none do, and the private
  # ranges and 100.64.0.0/10 reach only kubelets, members' apiservers, DNS and metrics.
  default: []
  # Each replaces the default for the port of that name in server.listen.
  address: []
  name: []
  http: []
  dns: []
  metrics: []
  connect: []
  members: []
  # Who may show a token at the proxy. Empty: the private ranges, and the default.
  proxy: []

limits:
  # Time for a new connection to say what it wants.
  handshakeTimeout: 10s
  handshakesPerSecond: 500 # of links, at each replica
  # Connections that have not yet said what they want.
  pending: 4096
  # The same for one source address, which a whole site may share.
  pendingPerSource: 1024
  # All connections of one source, which gets 8 more for each node and member.
  connectionsPerSource: 1024
  # Open at once to one agent. A source may hold a third, and a quarter is kept for the server's own host.
  streamsPerLink: 1024
  headerBytes: 65536 # the largest HTTP header
  csrsPerNodePerMinute: 10

# Keeps the condition CulvertConnected on edge nodes, for which the server may patch nodes/status.
# true: only where an admission policy holds it to that condition. always: also without one. Or false.
nodeCondition:
  enabled: true

# On Kubernetes 1.30 and later, refuses mirror pods that would join Culvert's Services,
# an agent's Event about another node, and the server's writing more than it needs to.
admissionPolicy:
  enabled: true
