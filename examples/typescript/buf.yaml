version: v2
modules:
  - path: node_modules/google-proto-files
    includes: [node_modules/google-proto-files/google/rpc]
