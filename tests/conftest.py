import os
from fnmatch import fnmatchcase

import pytest

# Set before any test imports DeepSpeed or a cloud client. No test may reach beyond this machine.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DS_ACCELERATOR="cpu",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
)

# What `make quick` leaves out, as globs on test ids. A single test can also carry `@pytest.mark.slow`.
SLOW = [
    # Real training runs.
    "real_runs/*",
    "training/test_callback.py::*",
    "training/test_saving.py::*",
    # Servers, clusters and installs.
    "remote/test_commands.py::*",
    "commands/convert/test_cluster.py::*",
    "project/test_install.py::*",
    # Many subprocesses, or ones that import torch.
    "commands/*/test_interruptions.py::*",
    "commands/test_allowlist.py::test_verify_reports_*",
    "commands/test_allowlist.py::test_verify_loads_*",
    "commands/test_diff.py::test_exit_codes",
    "commands/test_diff.py::test_the_printed_commands_remove_a_prefix*",
    "commands/test_load.py::test_without_torch_*",
    "commands/scan/test_risk.py::test_no_command_runs_any_of_them",
    "project/test_torch_drift.py::*",
    # Large files.
    "commands/convert/test_stream.py::test_random_views_of_a_storage_larger_than_a_task_*",
    "commands/test_diff.py::test_memory_does_not_grow_with_the_tensor",
    "formats/test_cases.py::test_a_file_past_a_limit_*",
    # Long sweeps.
    "commands/repair/test_state.py::test_a_plan_and_a_copy_leave_the_input_alone*",
    "commands/repair/test_state.py::test_no_value_in_any_field_*",
    "commands/repair/test_state.py::test_wherever_the_file_is_cut_*",
    "commands/scan/test_verdict_differential.py::*",
    "commands/test_diff.py::test_differences_equal_those_of_exact_arithmetic",
    "formats/test_malformed.py::test_a_strange_value_*",
    "units/test_pickle_reader.py::test_plain_data_reads_as_python_wrote_it",
]


def pytest_itemcollected(item):
    if any(fnmatchcase(item.nodeid, f"tests/{glob}") for glob in SLOW):
        item.add_marker(pytest.mark.slow)
