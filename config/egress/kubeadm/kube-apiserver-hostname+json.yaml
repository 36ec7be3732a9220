# An optional kubeadm patch that makes the apiserver ask for nodes by name, so
# that they may share an address; see docs/egress.md.

# The apiserver joins repeated values in order, so this one has to come before kubeadm's.
- op: add
  path: /spec/containers/0/command/1
  value: --kubelet-preferred-address-types=Hostname
