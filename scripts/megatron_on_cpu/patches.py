"""Makes megatron-core 0.18 run without a GPU. Nothing here touches how a model is cut, computed or saved."""

import contextlib
import functools
import multiprocessing
import sys
import types
import typing
from unittest import mock

import torch
import torch._dynamo
import transformers.models.auto.modeling_auto  # noqa: F401  It must not see the stand-in for Triton.


def import_megatron():
    typing.override = lambda function: function
    torch.compile = lambda function=None, **_: function or (lambda decorated: decorated)
    _pretend_to_have_a_gpu()
    triton = {name: mock.MagicMock(__version__="3.0.0") for name in ("triton", "triton.language")}
    sys.modules.update(triton)
    import megatron.core.models.gpt
    import megatron.training.training
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    for name in triton:
        del sys.modules[name]
    megatron.training.initialize._compile_dependencies = lambda: None
    megatron.training.checkpointing.report_memory = lambda *_: None
    filesystem_async.mp = types.SimpleNamespace(
        **vars(torch.multiprocessing) | {"get_context": lambda _: multiprocessing.get_context("fork")}
    )


def _pretend_to_have_a_gpu():
    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.device_count = lambda: 0
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.zeros(16, dtype=torch.uint8)
    cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0, total_memory=1 << 30, name="none")
    cuda.stream = lambda *_: contextlib.nullcontext()
    for name in ("synchronize", "manual_seed", "set_rng_state", "set_device", "empty_cache", "_lazy_call"):
        setattr(cuda, name, lambda *_, **__: None)
    cuda.current_stream = cuda.Stream = cuda.Event = _Idle
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_cpu(torch.Tensor.to)
    plain_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: plain_type(self, *to) if to else plain_type(self).replace(".", ".cuda.", 1)
    exchange = torch.distributed.all_to_all_single

    def all_to_all_single(output, given, output_split_sizes=None, input_split_sizes=None, **options):
        sizes = [None if each is None else list(map(int, each)) for each in (output_split_sizes, input_split_sizes)]
        return exchange(output, given, *sizes, **options)

    torch.distributed.all_to_all_single = all_to_all_single


class _Idle:
    """A stream or an event, all of whose methods do nothing."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return _Idle


def _on_cpu(function):
    def moved(value):
        return "cpu" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value

    @functools.wraps(function)
    def call(*args, **options):
        return function(*map(moved, args), **{name: moved(value) for name, value in options.items()})

    return call
