"""The public functions, one module each. Import them from `ckpt_doctor`."""
