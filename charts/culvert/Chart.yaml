apiVersion: v2
name: culvert
description: A reverse tunnel that lets the control plane reach kubelets on edge nodes behind NAT
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
keywords: [edge, tunnel, nat, kubelet]
annotations:
  artifacthub.io/license: Apache-2.0
