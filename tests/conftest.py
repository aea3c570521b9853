import os

# Set before any test imports DeepSpeed or a cloud client. No test may reach beyond this machine.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DS_ACCELERATOR="cpu",
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
)
