- id: ckpt-doctor
  name: ckpt-doctor scan
  description: Refuse checkpoints that are damaged or that name unknown or dangerous code.
  entry: ckpt-doctor scan
  language: python
  files: \.(pt|pth|ckpt|safetensors|th|pth\.tar|pt\.tar)$|(^|/)([^/]*pytorch_model[^/]*|adapter_model|training_args)\.bin$
  require_serial: true
