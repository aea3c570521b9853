- id: ckpt-doctor
  name: ckpt-doctor scan
  description: Refuse checkpoints that are damaged or that name unknown or dangerous code.
  entry: ckpt-doctor scan --allow-empty
  language: python
  files: |
    (?xi)
    (
      \.(pt|pth|pt2|ptl|th|ckpt|safetensors|pkl|pickle|dill|joblib|npy|npz|zip|tar|tgz|tbz2|txz|nemo|mar|keras)
      | (^|/)([^/]*pytorch_model[^/]*|adapter_model|training_args|optimizer|scheduler)\.bin
    )
    (\.(gz|bz2|xz|lzma|z|zlib))?$
  require_serial: true
