---
# Written by `cidrd-agent crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addresspools.cidrd.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
  labels:
    clusterctl.cluster.x-k8s.io: ""
    clusterctl.cluster.x-k8s.io/move: ""
spec:
  group: cidrd.io
  scope: Cluster
  names:
    kind: AddressPool
    plural: addresspools
    singular: addresspool
    categories:
    - cidrd
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ranges
      type: string
      jsonPath: .status.ranges
      priority: 0
    - name: Held
      type: string
      jsonPath: .status.usage[0].held
      priority: 0
    - name: Free
      type: string
      jsonPath: .status.usage[0].free
      priority: 0
    - name: Held-IPv6
      type: string
      jsonPath: .status.usage[?(@.family=="IPv6")].held
      priority: 1
    - name: Free-IPv6
      type: string
      jsonPath: .status.usage[?(@.family=="IPv6")].free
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
        description: A pool on the cidrd server, and the namespaces that may claim from it.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 200
          spec:
            type: object
            properties:
              name:
                type: string
                description: >-
                  The pool's name on the server. The default is this object's name. It cannot
                  change.
                maxLength: 253
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
              space:
                type: string
                description: The routing domain. The default is the agent's --space. It cannot change.
                maxLength: 253
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
              namespaceSelector:
                type: object
                properties:
                  matchLabels:
                    type: object
                    additionalProperties:
                      type: string
                    description: >-
                      Labels that the namespace must have. Each has kubernetes.io/metadata.name, with
                      its own name.
                  matchExpressions:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          description: The label's key.
                          type: string
                        operator:
                          description: In and NotIn need values. Exists and DoesNotExist take none.
                          type: string
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                        values:
                          description: The label's values.
                          type: array
                          items:
                            type: string
                      required:
                      - key
                      - operator
                      x-kubernetes-validations:
                      - rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && self.values.size() >
                          0)
                        message: In and NotIn need values, and the other operators take none
                    description: Requirements that its labels must all meet.
                    maxItems: 64
                description: >-
                  The namespaces that may claim from the pool. {} selects all of them. If it is
                  left out, none may.
              namespaceQuota:
                type: integer
                minimum: 0
                description: >-
                  How much each namespace may hold of each family, in addresses or in blocks of
                  the default size.
                maximum: 2147483647
              kind:
                type: string
                description: >-
                  Whether it grants blocks, which is the default, or single addresses. It cannot
                  change.
                enum:
                - blocks
                - addresses
              parent:
                type: string
                description: The pool that the ranges lie in.
                maxLength: 253
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
              ranges:
                type: array
                items:
                  type: string
                  maxLength: 91
                  x-kubernetes-validations:
                  - rule: >-
                      isCIDR(self) && cidr(self) == cidr(self).masked() ||
                      self.matches('^[^-]+-[^-]+$') && isIP(self.split('-')[0]) && isIP(self.split('-')[1])
                    message: must be a CIDR with no host bits, or FIRST-LAST
                description: CIDRs to grant from. A child of an address pool may also have FIRST-LAST.
                maxItems: 512
              carve:
                type: array
                items:
                  type: string
                  pattern: ^[iI][pP][vV][46]/[0-9]+$
                description: Sizes of ranges for the server to choose from the parent, such as ipv4/20.
                maxItems: 2
              ipv4PrefixLength:
                type: integer
                minimum: 0
                maximum: 32
                description: The default size of an IPv4 block. The default is 24.
              ipv6PrefixLength:
                type: integer
                minimum: 0
                maximum: 128
                description: The default size of an IPv6 block. The default is 64.
              exclusions:
                type: array
                items:
                  type: string
                  maxLength: 91
                  x-kubernetes-validations:
                  - rule: >-
                      isIP(self) || isCIDR(self) && cidr(self) == cidr(self).masked() ||
                      self.matches('^[^-]+-[^-]+$') && isIP(self.split('-')[0]) && isIP(self.split('-')[1])
                    message: must be an address, a CIDR with no host bits, or FIRST-LAST
                description: "What no new grant overlaps, here or in a child pool: addresses, CIDRs or FIRST-LAST."
                maxItems: 4096
              gateways:
                type: array
                items:
                  type: string
                  maxLength: 91
                  x-kubernetes-validations:
                  - rule: isIP(self)
                    message: must be an address
                description: "For an address pool: at most one for each range."
                maxItems: 512
              drainingRanges:
                type: array
                items:
                  type: string
                  maxLength: 91
                  x-kubernetes-validations:
                  - rule: >-
                      isCIDR(self) && cidr(self) == cidr(self).masked() ||
                      self.matches('^[^-]+-[^-]+$') && isIP(self.split('-')[0]) && isIP(self.split('-')[1])
                    message: must be a CIDR with no host bits, or FIRST-LAST
                description: Those of the ranges that make no new grants.
                maxItems: 512
              draining:
                type: boolean
                description: The pool makes no new grants, and is passed over when the server chooses one.
              paused:
                type: boolean
                description: >-
                  With true, the pool makes no new grants. Only `cidrctl pool resume` ends a
                  pause, and never this key.
              strategy:
                type: string
                description: >-
                  With rotate, the default, a freed block is reused last. With pack, large blocks
                  stay whole.
                enum:
                - rotate
                - pack
              cooldown:
                type: string
                description: For this long, such as 10m, a freed block goes only to its last owner.
                maxLength: 64
                pattern: ^([0-9]+ ?[A-Za-z]+ ?)+$
              autoSelect:
                type: boolean
                description: The server may choose this pool for a request that names none.
              selector:
                type: string
                description: "With autoSelect: the labels of the requests that it serves, such as rack=a,!spot."
                maxLength: 4096
              priority:
                type: integer
                description: "With autoSelect: a higher one is tried first."
                minimum: -2147483648
                maximum: 2147483647
              labels:
                type: object
                additionalProperties:
                  type: string
                  maxLength: 512
                description: The pool's own labels.
                maxProperties: 64
              description:
                type: string
                description: Free text, of up to 1,024 bytes.
                maxLength: 1024
            description: >-
              With ranges or carve, the pool to create and keep so. With neither, an existing
              pool to open to claims.
            x-kubernetes-validations:
            - rule: >-
                has(self.name) == has(oldSelf.name) && (!has(self.name) || self.name ==
                oldSelf.name)
              message: name cannot change
            - rule: >-
                has(self.space) == has(oldSelf.space) && (!has(self.space) || self.space ==
                oldSelf.space)
              message: space cannot change
            - rule: "!(has(self.ranges) && self.ranges.size() > 0 || has(self.carve) && self.carve.size() > 0) || !(has(oldSelf.ranges) && oldSelf.ranges.size() > 0 || has(oldSelf.carve) && oldSelf.carve.size() > 0) || (has(self.kind) && self.kind == 'addresses') == (has(oldSelf.kind) && oldSelf.kind == 'addresses')"
              message: kind cannot change
            - rule: >-
                (has(self.ranges) && self.ranges.size() > 0 || has(self.carve) &&
                self.carve.size() > 0) || !(has(self.kind) || has(self.parent) || has(self.ranges) ||
                has(self.carve) || has(self.ipv4PrefixLength) || has(self.ipv6PrefixLength) ||
                has(self.exclusions) || has(self.gateways) || has(self.drainingRanges) ||
                has(self.draining) || has(self.paused) || has(self.strategy) || has(self.cooldown) ||
                has(self.autoSelect) || has(self.selector) || has(self.priority) || has(self.labels) ||
                has(self.description))
              message: >-
                with no ranges and no carve this refers to an existing pool, and cannot have
                its settings
            - rule: "!has(self.carve) || has(self.parent)"
              message: carve needs a parent
            - rule: "!has(self.gateways) || self.gateways.size() == 0 || (has(self.kind) && self.kind == 'addresses')"
              message: "gateways need `kind: addresses`"
            - rule: "!has(self.ranges) || has(self.parent) && (has(self.kind) && self.kind == 'addresses') || self.ranges.all(it, !it.contains('-'))"
              message: "FIRST-LAST is for a child of an address pool, with `kind: addresses`; write CIDRs"
            - rule: "!has(self.namespaceQuota) || has(self.namespaceSelector)"
              message: namespaceQuota needs a namespaceSelector
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                description: >-
                  The generation of the spec that this status is about, or -1 before the agent
                  has seen the object.
              epoch:
                type: string
                description: >-
                  The ID of the store in which the pool was last seen. In any other store, it is
                  created paused.
              ranges:
                type: array
                items:
                  type: string
                description: Its ranges, with those that were carved.
              usage:
                type: array
                items:
                  description: Counts are text, since those of IPv6 can outgrow any integer.
                  type: object
                  properties:
                    family:
                      description: IPv4 or IPv6.
                      type: string
                    prefixLength:
                      description: The default block size.
                      type: integer
                    total:
                      description: How many blocks of that size the ranges have.
                      type: string
                    held:
                      description: How many blocks are held, of any size and by anyone.
                      type: string
                    free:
                      description: How many blocks of that size could be granted now.
                      type: string
                description: How full it is, for each family. This is up to 5 seconds old.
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
            description: The pool as the server has it.
            default:
              observedGeneration: -1
