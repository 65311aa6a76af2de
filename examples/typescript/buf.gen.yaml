version: v2
inputs:
  - directory: ../../protos
  - directory: .
plugins:
  - local: protoc-gen-es
    out: gen
    opt: [target=ts, import_extension=js]
