# Stock konnectivity agents that connect to Culvert; see docs/migrating.md.
# Set --proxy-server-host, and give them the CA of the chart's konnectivity.tlsSecret:
#
#   kubectl -n kube-system create configmap konnectivity-culvert-ca --from-file=ca.crt
#
# They run under the ServiceAccount that the cluster's present agents have.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: konnectivity-agent-culvert
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: konnectivity-agent-culvert
  template:
    metadata:
      labels:
        app.kubernetes.io/name: konnectivity-agent-culvert
    spec:
      serviceAccountName: konnectivity-agent
      automountServiceAccountToken: false
      # Only so can they reach ports.localhost.
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: system-node-critical
      # Every edge node. Where Culvert's agent runs too, this one waits in reserve.
      nodeSelector:
        openyurt.io/is-edge-worker: "true"
      tolerations:
        - operator: Exists
      # An agent goes on serving after SIGTERM, until it is killed.
      terminationGracePeriodSeconds: 1
      containers:
        - name: agent
          image: registry.k8s.io/kas-network-proxy/proxy-agent:v0.36.0
          command: [/proxy-agent]
          args:
            - --proxy-server-host=tunnel.example.com
            - --proxy-server-port=8142
            - --ca-cert=/etc/konnectivity/ca.crt
            - --service-account-token-path=/etc/konnectivity/token
            # Not the default ports, which the present agents may hold.
            - --health-server-host=127.0.0.1
            - --health-server-port=8143
            - --admin-server-port=8144
            - --v=1
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: credentials
              mountPath: /etc/konnectivity
              readOnly: true
      volumes:
        - name: credentials
          projected:
            sources:
              - serviceAccountToken:
                  path: token
                  audience: system:konnectivity-server
              - configMap:
                  name: konnectivity-culvert-ca
