# A kubeadm patch that makes the apiserver reach nodes by name; see docs/modes.md.
# Put an address in place of the nameserver, braces included. Until then kubeadm refuses it.

# kubeadm passes this flag too, with InternalIP first. The apiserver joins
# repeated values in order, so this one has to come before kubeadm's.
- op: add
  path: /spec/containers/0/command/1
  value: --kubelet-preferred-address-types=Hostname
- op: add
  path: /spec/dnsPolicy
  value: None
- op: add
  path: /spec/dnsConfig
  value:
    nameservers:
      # kubectl -n culvert-system get service culvert-dns
      - {CULVERT_DNS}
      # Add no other: while Culvert is down, it could give an edge node's name another machine's address.
    # Without a search list, Go would also try a node's name in the host's own domain.
    searches: [cluster.local]
    options:
      - name: ndots
        value: "0"
      - name: timeout
        value: "1"
# After a reboot the apiserver starts before any Service works. List the names that it
# needs then: an outside etcd's, and those in the URLs of webhooks that fail closed.
# - op: add
#   path: /spec/hostAliases
#   value: [{ip: 10.0.0.5, hostnames: [etcd-1.example.com]}]
