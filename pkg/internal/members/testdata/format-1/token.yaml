apiVersion: v1
data:
  expiration: MjAwMC0wMS0wMVQwMTowMDowMFo=
  token: ZXhhbXBsZS10b2tlbi1vZi1mb3JtYXQtMQ==
kind: Secret
metadata:
  name: culvert-join-shop-1
  namespace: culvert-system
type: culvert.dev/join-token
