# A kubeadm patch for any of the three egress configurations; see docs/egress.md.
# Copy the one you chose to /etc/kubernetes/culvert/egress.yaml first.
- op: add
  path: /spec/containers/0/command/-
  value: --egress-selector-config-file=/etc/kubernetes/culvert/egress.yaml
- op: add
  path: /spec/volumes/-
  value:
    name: culvert-config
    hostPath: {path: /etc/kubernetes/culvert, type: Directory}
- op: add
  path: /spec/containers/0/volumeMounts/-
  value: {name: culvert-config, mountPath: /etc/kubernetes/culvert, readOnly: true}

# The directory and not a socket: each new server makes its sockets anew.
- op: add
  path: /spec/volumes/-
  value:
    name: culvert-sockets
    hostPath: {path: /run/culvert, type: DirectoryOrCreate}
- op: add
  path: /spec/containers/0/volumeMounts/-
  value: {name: culvert-sockets, mountPath: /run/culvert}
