"""What the fork server of processes.py prepares for all its children."""

import gc
import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

gc.disable()
with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # CUDA does not survive a fork
    for name in (
        *(f"fulgurite.recipes.{recipe}.recipe" for recipe in ("face", "classify", "wsddn")),
        *("tests.recipes.faults.saboteur", "tests.interpreter", "torch._dynamo", "pytest"),
        *filter(find_spec, ["wandb"]),
    ):
        import_module(name)
    tiny = import_module("tests.recipes.running").TINY
    import_module("fulgurite.recipes.config.planning").plan("train", tiny)  # composed once, for most jobs
gc.freeze()  # a child's collections would copy every page
gc.enable()
