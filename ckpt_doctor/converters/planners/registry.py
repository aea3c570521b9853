"""Which kind of output a conversion asks for, and the planner of each. A new kind is one module and one case."""

from collections.abc import Callable

from ckpt_doctor.converters.options import ConvertOptions
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion
from ckpt_doctor.converters.planners.json import is_json_export, plan_json
from ckpt_doctor.converters.planners.lightning import plan_lightning
from ckpt_doctor.converters.planners.merge import plan_merge
from ckpt_doctor.converters.planners.parts import plan_parts, root_of_parts
from ckpt_doctor.converters.planners.restore import plan_restore
from ckpt_doctor.converters.planners.rewrite import plan_rewrite
from ckpt_doctor.converters.planners.weights import plan_weights
from ckpt_doctor.core.findings import os_failure
from ckpt_doctor.core.values.descent import collector_paused


def make_plan(options: ConvertOptions) -> Plan:
    conversion = Conversion(options)
    try:
        with collector_paused():
            return _planner_for(conversion)(conversion)
    except OSError as failure:
        raise os_failure(str(failure.filename or options.output or "."), failure) from failure


def _planner_for(conversion: Conversion) -> Callable[[Conversion], Plan]:
    if conversion.options.merge_into is not None:
        return plan_merge
    if conversion.options.to == "lightning":
        return plan_lightning
    wants_all_as_torch = conversion.options.to == "torch" and conversion.options.takes_everything
    if wants_all_as_torch and conversion.manifest is not None:
        return plan_restore
    if root_of_parts(conversion) is not None:
        return plan_parts
    if is_json_export(conversion):
        return plan_json
    if wants_all_as_torch and conversion.is_lone_file("torch", "pickle"):
        return plan_rewrite
    return plan_weights
