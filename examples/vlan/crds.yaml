apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vlanclusters.example.cidrd.io
spec:
  group: example.cidrd.io
  scope: Namespaced
  names: {kind: VlanCluster, plural: vlanclusters}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vlanmachines.example.cidrd.io
spec:
  group: example.cidrd.io
  scope: Namespaced
  names: {kind: VlanMachine, plural: vlanmachines}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Address, type: string, jsonPath: .status.address}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [cluster]
              properties:
                cluster:
                  type: string
                  pattern: ^[a-z0-9][-.a-z0-9]*$
                  maxLength: 253
                  x-kubernetes-validations: [{rule: self == oldSelf, message: a machine cannot change clusters}]
            status:
              type: object
              properties:
                address: {type: string}
