apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cidrd.yaml
images:
  - {name: localhost/cidrd, newName: localhost/cidrd}
