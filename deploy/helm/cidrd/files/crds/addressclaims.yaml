---
# Written by `cidrd-agent crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addressclaims.cidrd.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: cidrd.io
  scope: Namespaced
  names:
    kind: AddressClaim
    plural: addressclaims
    singular: addressclaim
    categories:
    - cidrd
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Pool
      type: string
      jsonPath: .spec.pool
      priority: 0
    - name: Block
      type: string
      jsonPath: .status.blocks[0].cidr
      priority: 0
    - name: Second-Block
      type: string
      jsonPath: .status.blocks[1].cidr
      priority: 1
    - name: Reclaim
      type: string
      jsonPath: .spec.reclaimPolicy
      priority: 1
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: Asks an AddressPool for an address or a block, of one family or both.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            properties:
              pool:
                type: string
                description: The name of an AddressPool that selects this namespace.
                minLength: 1
                maxLength: 253
              blocks:
                type: array
                items:
                  type: object
                  properties:
                    family:
                      description: It may be left out with cidr, or if the pool has only one family.
                      type: string
                      maxLength: 11
                      enum:
                      - IPv4
                      - IPv6
                      - ipv4
                      - ipv6
                      - FAMILY_IPV4
                      - FAMILY_IPV6
                    prefixLength:
                      description: The block's size. The default is the pool's.
                      type: integer
                      minimum: 0
                      maximum: 128
                    cidr:
                      description: Exactly this address or block.
                      type: string
                      maxLength: 49
                      x-kubernetes-validations:
                      - rule: isIP(self) || isCIDR(self) && cidr(self) == cidr(self).masked()
                        message: must be an address, or a CIDR with no host bits
                    pool:
                      description: Another AddressPool of the same space, for this block.
                      type: string
                      minLength: 1
                      maxLength: 253
                  x-kubernetes-validations:
                  - rule: "!has(self.cidr) || !has(self.family) || self.cidr.contains(':') == self.family.endsWith('6')"
                    message: cidr is not of this family
                  - rule: "!has(self.cidr) || !has(self.prefixLength) || !isCIDR(self.cidr) || cidr(self.cidr).prefixLength() == self.prefixLength"
                    message: cidr does not have this prefixLength
                  - rule: "!has(self.family) || !has(self.prefixLength) || self.family.endsWith('6') || self.prefixLength <= 32"
                    message: an IPv4 prefixLength is at most 32
                description: "At most one for each family. If left out: one address, or block of the default size, of each that the pool has."
                maxItems: 2
                x-kubernetes-validations:
                - rule: "self.size() < 2 || self.all(it, has(it.cidr) || has(it.family)) && (has(self[0].cidr) ? self[0].cidr.contains(':') : has(self[0].family) && self[0].family.endsWith('6')) != (has(self[1].cidr) ? self[1].cidr.contains(':') : has(self[1].family) && self[1].family.endsWith('6'))"
                  message: two blocks must be one IPv4 and one IPv6
              reclaimPolicy:
                type: string
                description: >-
                  What deleting the claim does. Release frees its blocks. Retain keeps them for
                  the next claim of this name.
                enum:
                - Release
                - Retain
                default: Release
            required:
            - pool
            description: What is asked for. Only reclaimPolicy can change.
            x-kubernetes-validations:
            - rule: self.pool == oldSelf.pool
              message: pool cannot change; make a new claim
            - rule: >-
                has(self.blocks) == has(oldSelf.blocks) && (!has(self.blocks) || self.blocks ==
                oldSelf.blocks)
              message: blocks cannot change; make a new claim
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                description: >-
                  The generation of the spec that this status is about, or -1 before the agent
                  has seen the object.
              blocks:
                type: array
                items:
                  type: object
                  properties:
                    cidr:
                      description: A single address is a /32 or a /128.
                      type: string
                    subnet:
                      description: "In an address pool: the subnet that the address was in when it was granted."
                      type: string
                    gateway:
                      description: "In an address pool: the gateway that this subnet had then."
                      type: string
                description: The claim's blocks. Once written, they never change.
              reserved:
                type: boolean
                description: >-
                  The blocks were reserved for the claim's name, so deleting the claim does not
                  free them.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: Which condition this is.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, and what to do about it.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                      format: date-time
                    observedGeneration:
                      description: The generation of the spec that it is about.
                      type: integer
                  required:
                  - type
                  - status
                description: Ready, and while that is False either Reconciling or Stalled.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
            description: What was granted.
            default:
              observedGeneration: -1
