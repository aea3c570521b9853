"""Plans Trainer's state or arguments as one JSON file."""

from pathlib import Path

from ckpt_doctor.converters.destination import Destination
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion, inputs_of
from ckpt_doctor.converters.trainer_files import sanitized_file
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.loaders.discovery.names import TRAINING_ARGS


def is_json_export(conversion: Conversion) -> bool:
    """A Trainer state can become nothing else. The arguments can also be rewritten as a torch file."""
    checkpoint = conversion.checkpoint
    if checkpoint.kind == "trainer-state":
        return True
    return checkpoint.path.endswith(TRAINING_ARGS) and _json_output(conversion) is not None


def plan_json(conversion: Conversion) -> Plan:
    checkpoint, output = conversion.checkpoint, _json_output(conversion)
    if output is None:
        raise misuse("-o", "a Trainer state is written as one JSON file", "name it, as in -o state.json")
    destination = Destination(output, is_file=True)
    return Plan(
        source=checkpoint.path,
        inputs=inputs_of(checkpoint, destination),
        destination=destination,
        outputs=[sanitized_file(checkpoint.files[0], output.name)],
        remarks=checkpoint.remarks,
    )


def _json_output(conversion: Conversion) -> Path | None:
    output = conversion.options.output
    return output if output and output.suffix == ".json" else None
