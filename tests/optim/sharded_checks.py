"""What each rank of ``test_sharded.py`` runs. Every check takes the device."""

import copy
import functools
import os
import pickle
import re
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from fulgurite import CenterSGD, MarginSoftmaxLoss
from fulgurite.ops.margin_softmax.sharded import GlobalBatch
from fulgurite.ops.margin_softmax.split import SoftmaxParts
from fulgurite.ops.shards import Shard

from .ranks import PATIENCE
from .sharded_training import (
    checkpoint,
    equals_one_process,
    float16_overflows,
    ignored_rows,
    one_rank_overflows,
    ranking,
    sampling,
    serving,
)
from .sharded_twins import FAILURES, INPUTS, WIDTH, Model, ShardedTwins, close, everyones, expect
from .twins import ADAMW, SGD

TORCH_ADAMW = None, *ADAMW[1:]
SMALL_STEPS = *SGD[:2], SGD[2] | {"lr": 1e-3}
EARLY = {}  # what a rank made before it joined the group


def run(rank, ranks, store, backend, path, device, checks):
    os.environ["FULGURITE_BACKEND"], device = path, torch.device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    EARLY["small"] = Model().to(device)
    EARLY["optimizer"] = CenterSGD(Model().to(device).head, lr=0.1)
    momentum = torch.arange(23.0, device=device)[:, None].repeat(1, WIDTH)
    EARLY["optimizer"].state[EARLY["optimizer"].head.centers]["momentum_buffer"] = momentum
    with mock.patch("fulgurite.losses.centers._MAX_WHOLE_NUMEL", 10):
        EARLY["large"] = Model(1001).to(memory_format=torch.channels_last)
    bound = {"device_id": device} if backend == "nccl" else {}  # as Lightning does
    dist.init_process_group(backend, f"file://{store}", PATIENCE, ranks, rank, **bound)
    for name in checks:
        known = len(FAILURES)
        try:
            CHECKS[name](device)
        except Exception as error:
            error.add_note(f"In {name!r} on rank {rank}, after these failures: {FAILURES}")
            raise
        FAILURES[known:] = [f"rank {rank}, {name}, {failure}" for failure in FAILURES[known:]]
    failures = [failure for each in everyones(FAILURES) for failure in each]
    dist.destroy_process_group()
    assert not failures, "\n".join(failures)


def message_of(call):
    """The text of the error or the warnings that ``call`` gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", module="fulgurite")
        try:
            call()
        except (RuntimeError, ValueError) as error:
            return str(error)
    return " ".join(str(each.message) for each in caught if each.category is UserWarning)


def built_before_the_group(device):
    torch.manual_seed(0)
    whole, small, large = Model(sharded=False).head.centers, EARLY["small"].head, EARLY["large"].head
    with serving(device):
        small.predict(torch.ones(1, WIDTH, device=device))
    expect("a small head is one process's", torch.equal(small.centers.cpu(), whole[small.local_classes]))
    expect("it can still learn", not small.centers.is_inference())
    expect("a large head has waited", large.centers.numel() == 0)
    drawn = mock.patch("torch.nn.init.normal_", wraps=torch.nn.init.normal_)
    with mock.patch("fulgurite.losses.centers._MAX_WHOLE_NUMEL", 10), drawn as normal:
        DistributedDataParallel(EARLY["large"].to(device))
    expect(
        "it draws its own rows",
        [len(call.args[0]) for call in normal.call_args_list] == [len(large.local_classes)],
    )
    expect(
        "slices cover it", [c for each in everyones(large.local_classes) for c in each] == list(range(1001))
    )
    expect("at the usual deviation", abs(large.centers.std().item() - 0.01) < 1e-3)
    expect("ranks differ", len(set(everyones(large.centers[0, 0].item()))) == dist.get_world_size())

    optimizer, head = EARLY["optimizer"], EARLY["optimizer"].head
    if 0 in head.local_classes:
        head.centers.data[0] *= 1e-10
    scaler, labels = (
        torch.amp.GradScaler(device.type, 2.0**105),
        torch.zeros(1, dtype=torch.long, device=device),
    )
    scaler.scale(head(torch.ones(1, WIDTH, device=device), labels)).backward()
    scaler.step(optimizer)
    scaler.update()
    expect("an early optimizer skips with the others", scaler.get_scale() == 2.0**104)
    optimizer.zero_grad()
    (0 * head(torch.ones(1, WIDTH, device=device), labels)).backward()
    optimizer.step()
    momentum = optimizer.state[head.centers]["momentum_buffer"][:, 0].cpu()
    close("its momentum is cut too", momentum, 0.9 * torch.tensor(head.local_classes))


class Wire(TorchDispatchMode):
    """Notes the bytes of each collective's first argument: what it sums, or what it gathers."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.sizes.append(sum(part.nbytes for part in torch.utils._pytree.tree_leaves(args[0])))
        return func(*args, **kwargs or {})


def wire(device):
    rows = 4 * dist.get_world_size()
    for classes in (23, 2300):
        twins = ShardedTwins(device, classes=classes)
        twins.train(2)  # DDP arranges its buckets
        with Wire() as seen:
            twins.train(1)
        head, body = rows * (8 * WIDTH + 28) + 12, 4 * (INPUTS + 1) * WIDTH  # as docs/scale.md has it
        expect(
            f"{classes} classes send {seen.sizes}", sum(seen.sizes) == head + body and len(seen.sizes) == 9
        )


def guards(device):
    batch, ranks = (torch.ones(2, INPUTS), torch.tensor([0, 5])), dist.get_world_size()

    def verdict(model, optimize=True):
        head = next(part for part in model.modules() if isinstance(part, MarginSoftmaxLoss))
        wrapper, _optimizer = DistributedDataParallel(model), optimize and CenterSGD(head, lr=0.1)
        return message_of(lambda: wrapper(*batch))

    class Outer(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.parts = torch.nn.ModuleList([model])

        def forward(self, *batch):
            return self.parts[0](*batch)

    expect("nested", verdict(Outer(Model())) == "")
    expect("converted", verdict(torch.nn.SyncBatchNorm.convert_sync_batchnorm(Outer(Model()))) == "")
    expect("compiled", verdict(torch.compile(Model(), backend="eager")) == "")
    expect("copied", verdict(copy.deepcopy(Model())) == verdict(pickle.loads(pickle.dumps(Model()))) == "")
    expect("another optimizer", "resuming goes wrong" in verdict(Model(), optimize=False))
    for learns in (True, False):
        late = Outer(Model(sharded=False))
        late.parts[0].head = Model(6).head.requires_grad_(learns)
        expect(f"attached late, learning {learns}", "DDP is averaging" in verdict(late))
    frozen, replaced = Model(), Model()
    frozen.head.requires_grad_(False)
    expect("frozen", verdict(frozen, optimize=False) == "")
    replaced.head = Model(sharded=False).head
    expect("unsharded", "Set sharded=True" in verdict(replaced))
    expect("DDP has a replaced head", not DistributedDataParallel(replaced).parameters_to_ignore)
    expect("too few classes", "cannot be sharded" in message_of(lambda: Model(ranks - 1)))
    message = message_of(lambda: Model(6).head.load_state_dict({"centers": torch.ones(6 // ranks, WIDTH)}))
    expect("a smaller head's centres", re.search(r"saved as \[[23], 19\].*\[6, 19\]", everyones(message)[0]))


def exchange(device):
    """The collectives themselves, which a head on one rank does without."""
    shard = Shard(5, 1, dist.get_rank(), dist.get_world_size())
    agree, rows = GlobalBatch.agree(shard, 3), torch.arange(6.0, device=device).view(3, 2).requires_grad_()
    joined = agree.join(SoftmaxParts(*agree.gather(rows, 0).T))
    (total := agree.total(joined.logsumexp.sum() + 2 * joined.target.sum())).backward()
    expect("the total", total.item() == 24 and rows.grad.tolist() == [[1, 2]] * 3)


def trained(**settings):
    return functools.partial(equals_one_process, **settings)


CHECKS = {
    "sgd": trained(),
    "adamw, unequal batches": trained(kind=ADAMW, sizes=(5, 2, 3)),
    "torch's adamw": trained(kind=TORCH_ADAMW, sizes=(3, 5, 1)),
    "no positives, empty batch, sum": trained(below=5, sizes=(5, 0, 2), reduction="sum"),
    "one class a rank": trained(classes=3),
    "none, own margins": trained(reduction="none", per_sample=True, sizes=(3, 4, 0)),
    "sub-centres, scale 128": trained(kind=SMALL_STEPS, sub_centers=3, scale=128.0),
    "accumulation": trained(accumulate=2),
    "autocast": trained(autocast=torch.bfloat16),
    "autocast, accumulation, adamw": trained(autocast=torch.bfloat16, accumulate=2, kind=ADAMW),
    "autocast, torch's adamw": trained(autocast=torch.bfloat16, kind=TORCH_ADAMW),
    "unused parameters": trained(ddp={"find_unused_parameters": True, "gradient_as_bucket_view": True}),
    "static graph": trained(ddp={"static_graph": True}),
    "unsharded": trained(sharded=False, reduction="none", accumulate=2),
    "unsharded, unused": trained(sharded=False, reduction="none", ddp={"find_unused_parameters": True}),
    "sampling": sampling,
    "sampling, adamw, sub-centres": functools.partial(sampling, kind=ADAMW, sub_centers=2),
    "sampling, many positives": functools.partial(sampling, sample_rate=0.02, below=30),
    "sampling, unsharded": functools.partial(sampling, sharded=False),
} | {
    check.__name__.replace("_", " "): check
    for check in (
        *(ignored_rows, ranking, one_rank_overflows, float16_overflows, checkpoint),
        *(built_before_the_group, wire, guards, exchange),
    )
}
