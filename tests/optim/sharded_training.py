"""The checks in which a sharded model must equal its twin. All ranks run each together."""

import copy
import io
from unittest import mock

import torch
import torch.distributed as dist

from fulgurite.ops.margin_softmax.low_rank_grad import PendingGradients

from .sharded_twins import WIDTH, ShardedTwins, close, everyones, expect
from .twins import ADAMW


def serving(device):
    """Not every torch lets gloo stage a GPU's inference tensors."""
    return torch.inference_mode() if device.type == "cpu" else torch.no_grad()


def equals_one_process(device, accumulate=1, **settings):
    twins = ShardedTwins(device, **settings)
    twins.train(2, accumulate)
    twins.compare()


def ignored_rows(device):
    twins = ShardedTwins(device)
    twins.backward(twins.batch(ignored=range(4 if dist.get_world_size() > 1 else 3)))
    twins.step()
    inputs, labels = twins.batch()
    (loss := twins.loss((inputs, labels.fill_(-1)))).backward()
    (0 * twins.twin_cosines(inputs).sum()).backward()
    expect("no rows give no loss", loss.item() == 0)
    twins.step()
    twins.compare()


def sampling(device, **settings):
    twins = ShardedTwins(device, **{"classes": 101, "sample_rate": 0.3} | settings)
    head, group, state = twins.head, twins.head.sub_centers, twins.twin_optimizers[0].state
    for _ in range(2):
        (loss := twins.loss(batch := twins.batch())).backward()
        own = PendingGradients.of(head.centers).parts[-1].loop.rows.index.cpu() + twins.rows.start
        rows = torch.zeros(len(twins.start), dtype=torch.bool)
        rows[[row for each in everyones(own.tolist()) for row in each]] = True
        positives = set(batch[1].tolist()) - {-1}
        count = max(
            int(head.sample_rate * len(head.local_classes)), len(positives & set(head.local_classes)), 1
        )
        expect(
            "positives and a share are kept",
            rows[::group][list(positives)].all() and len(own) == count * group,
        )
        (expected := twins.twin_loss(batch, rows[::group])).backward()
        close("loss", loss, expected, twins.tolerance)
        centers, ours = {"centers": twins.twin_centers.data}, head.centers.clone()
        before = copy.deepcopy(state[twins.twin_centers] | centers)
        twins.step()
        for name, value in (state[twins.twin_centers] | centers).items():
            if value.dim():
                value[~rows] = before[name][~rows] if name in before else 0
        expect("just those rows move", torch.equal((head.centers != ours).any(1).cpu(), rows[twins.rows]))
    twins.compare()


def ranking(device):
    twins = ShardedTwins(device, sizes=(3, 0, 5), sub_centers=2)
    inputs, labels = twins.batch()
    expected = 8 * twins.twin_cosines(inputs)[twins.own]
    with serving(device):
        embeddings = twins.model.body(inputs[twins.own].to(device))
        close("logits", twins.head.logits(embeddings), expected)
        close("loss", twins.head(embeddings, labels[twins.own].to(device)), twins.twin_loss((inputs, labels)))
        for k in (1, 13, 23):
            scores, classes = twins.head.predict(embeddings, k)
            close(f"the best {k}", scores, expected.topk(k).values)
            close(f"the best {k} classes", expected.gather(1, classes.cpu()), expected.topk(k).values)


def scaled_step(twins, scaler, batch):
    """Clip, step both twins unless the scaler skips, and say whether it did."""
    (optimizer,), scale = twins.optimizers, scaler.get_scale()
    scaler.scale(twins.loss(batch)).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.1)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if not (skipped := scaler.get_scale() < scale):
        twins.twin_loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(twins.twin_body.parameters(), 0.1)
        twins.step(twins.twin_optimizers)
    return skipped


def one_rank_overflows(device):
    """A target's gradient is divided by its centre's length, so a tiny one overflows on its rank alone."""
    twins, scaler = ShardedTwins(device), torch.amp.GradScaler(device.type, 2.0**105, backoff_factor=2.0**-95)
    tiny, batch = twins.start.clone(), twins.batch()
    tiny[batch[1][0]] *= 1e-11
    twins.head.load_state_dict({"centers": tiny})
    skips = [scaled_step(twins, scaler, batch)]
    twins.head.load_state_dict({"centers": twins.start})
    skips += [scaled_step(twins, scaler, twins.batch()) for _ in range(2)]
    expect(f"only the first step is skipped: {skips}", skips == [True, False, False])
    twins.compare()


def float16_overflows(device):
    twins = ShardedTwins(device, autocast=torch.float16)
    scaler = torch.amp.GradScaler(device.type, 2.0**30, backoff_factor=2.0**-22)
    skips = [scaled_step(twins, scaler, twins.batch()) for _ in range(3)]
    expect(f"only the first step is skipped: {skips}", skips == [True, False, False])
    twins.compare()


def checkpoint(device):
    first, second = ShardedTwins(device, ADAMW), ShardedTwins(device, ADAMW)
    first.train(1)
    with mock.patch("fulgurite.ops.shards._MESSAGE_NUMEL", 3 * WIDTH):
        torch.save(
            states := [first.model.state_dict(), first.optimizers[0].state_dict()], file := io.BytesIO()
        )
    if dist.get_world_size() > 1 and not dist.get_rank():
        expect("the whole is on the host", states[0]["head.centers"].device.type == "cpu")
    model, optimizer = torch.load(io.BytesIO(everyones(file.getvalue())[0]), "cpu", weights_only=True)
    close("saved centres", model["head.centers"], first.twin_centers)
    second.model.load_state_dict(model)
    second.optimizers[0].load_state_dict(optimizer)
    for name in ("twin_body", "twin_centers", "twin_optimizers"):
        setattr(second, name, getattr(first, name))
    second.train(1)
    second.compare()
