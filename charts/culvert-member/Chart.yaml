apiVersion: v2
name: culvert-member
description: Lets a Culvert hub reach the API of this cluster, from behind NAT
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
keywords: [edge, tunnel, nat, multicluster]
annotations:
  artifacthub.io/license: Apache-2.0
