"""A DeepSpeed save for another number of GPUs or another ZeRO stage.

Each optimizer group is read as its parameters in the optimizer's order, and then laid out as a run of the new size
would lay it out. DeepSpeed's loader trusts positions alone, so whatever leaves the order in doubt is refused.
"""
