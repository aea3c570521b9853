"""All scenarios by name."""

from tests.support.scenarios.fsdp import FSDP
from tests.support.scenarios.model_parallel import MODEL_PARALLEL
from tests.support.scenarios.trainer import ADAPTERS, WHOLE_MODELS
from tests.support.scenarios.zero import ZERO
from tests.support.scenarios.zero_variants import DEEPSPEED_0_18, ZENFLOW

SCENARIOS = ZERO | MODEL_PARALLEL | FSDP | WHOLE_MODELS | ADAPTERS | ZENFLOW | DEEPSPEED_0_18
