"""All scenarios by name."""

from tests.scenarios.fsdp import FSDP
from tests.scenarios.model_parallel import MODEL_PARALLEL
from tests.scenarios.trainer import ADAPTERS, WHOLE_MODELS
from tests.scenarios.zero import ZERO

SCENARIOS = ZERO | MODEL_PARALLEL | FSDP | WHOLE_MODELS | ADAPTERS
