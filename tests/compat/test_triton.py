from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.compiler import CompiledKernel

from fulgurite._compat.triton import direct_launcher
from fulgurite.kernels.rescale import rescale

from ..support import needs_gpu


def test_the_direct_call_is_tritons_own_without_its_hooks(monkeypatch):
    driver = SimpleNamespace(get_current_device=lambda: 3, get_current_stream={3: "stream"}.get)
    monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
    for hook in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, None)
    compiled = mock.Mock(**{"launch_metadata.return_value": None})

    CompiledKernel.__getitem__(compiled, (7, 1, 1))("x", "y")
    run, current_stream, fixed = direct_launcher(compiled)
    run(7, 1, 1, current_stream(3), *fixed, "x", "y")
    tritons, ours = compiled.run.call_args_list
    assert ours == tritons


@needs_gpu
def test_a_repeated_launch_skips_tritons_search_unless_the_alignment_differs():
    values, two = torch.ones(4100, device="cuda"), torch.tensor(2.0, device="cuda")
    rescale(values[:4096], two)
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
        rescale(values[4:], two)
    rescale(values[1:4097], two)
    assert values.tolist() == [2] + [4] * 3 + [8] * 4092 + [4] + [2] * 3
