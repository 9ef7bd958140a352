apiVersion: v2
name: cidrd
description: Pod ranges for Nodes, and IP address management over gRPC
type: application
version: 0.2.0
appVersion: 0.2.0
# ValidatingAdmissionPolicy, and tokens that name their Node.
kubeVersion: ">=1.30.0-0"
