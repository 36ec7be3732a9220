# A kubeadm patch that makes the apiserver reach nodes by name; see docs/modes.md.
# Set both nameservers before you use it. The apiserver must also verify kubelets
# (--kubelet-certificate-authority), which kubeadm does not set up by itself.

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
      # Service culvert-dns: the chart's dns.clusterIP.
      - 10.96.0.53
      # The first nameserver in this host's /etc/resolv.conf. After a reboot the
      # apiserver starts before any Service works.
      - 127.0.0.53
    options:
      - name: timeout
        value: "1"
