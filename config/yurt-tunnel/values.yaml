# Values for a release in kube-system that takes over from yurt-tunnel; see docs/migrating.md.

edgeSelector:
  - openyurt.io/is-edge-worker=true
  - openyurt.io/edge-enable-reverseTunnel-client=true

server:
  # The port that edge sites already dial. Service x-tunnel-server-svc has to give it up first.
  service:
    type: NodePort
    nodePort: 31008

ports:
  existingConfigMap: yurt-tunnel-server-cfg
  # yurt-tunnel always carried it. Set 0 if nothing uses it.
  kubeletReadOnly: 10255

intercept:
  # yurt-tunnel caught every listed port at the nodes' addresses. Add those that your callers dial that way.
  ports: [10255]

dns:
  yurtTunnelNodes: true
