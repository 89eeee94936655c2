"""A small model under our optimizers, and its twin in float64 with dense logits under torch's."""

import copy

import torch
import torch.nn.functional as F

from fulgurite import CenterAdamW, CenterSGD, MarginSoftmaxLoss
from fulgurite.functional import combined_margin

from ..support import relative_error

INPUTS = 7
SGD = CenterSGD, torch.optim.SGD, {"lr": 0.01, "momentum": 0.8, "weight_decay": 0.05}
ADAMW = CenterAdamW, torch.optim.AdamW, {"lr": 0.003, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.3}


class Twins:
    def __init__(self, device, kind=SGD, classes=150, width=19, changes=None, sparse=True, **head):
        ours, theirs, settings = kind
        settings = settings | (changes or {})
        self.device, self.body = device, torch.nn.Linear(INPUTS, width).to(device)
        self.head = MarginSoftmaxLoss(classes, width, **{"scale": 8.0, "m2": 0.3} | head).to(device)
        torch.nn.init.normal_(self.head.centers, std=0.2)
        self.optimizer = ours(
            self.head, **settings, sparse=sparse, backbone=torch.optim.SGD(self.body.parameters(), 0.02, 0.5)
        )
        self.twin_body = copy.deepcopy(self.body).double()
        self.start = self.head.centers.detach().double()
        self.twin_centers = self.start.clone().requires_grad_()
        self.twin_optimizers = (
            theirs([self.twin_centers], **settings),
            torch.optim.SGD(self.twin_body.parameters(), 0.02, 0.5),
        )

    def batch(self, samples=6):
        labels = torch.randint(self.head.num_classes, (samples,))
        labels[1:2], labels[3:4] = labels[0], -1
        return torch.randn(samples, INPUTS).to(self.device), labels.to(self.device)

    def loss(self, batch, autocast=None):
        embeddings = self.body(batch[0])
        with torch.autocast(self.device.type, autocast, enabled=autocast is not None):
            return self.head(embeddings, batch[1])

    def twin_loss(self, batch, classes=None):
        """Over all classes, or those of the mask ``classes``."""
        head, labels = self.head, batch[1]
        cosine = F.normalize(self.twin_body(batch[0].double())) @ F.normalize(self.twin_centers).T
        cosine = cosine.unflatten(1, (-1, head.sub_centers)).amax(2)
        logits = head.scale * combined_margin(cosine, labels, m1=head.m1, m2=head.m2, m3=head.m3)
        logits = logits if classes is None else logits.masked_fill(~classes, -torch.inf)
        return F.cross_entropy(logits, labels, ignore_index=-1)

    def step(self):
        for optimizer in (self.optimizer, *self.twin_optimizers):
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps=3, accumulate=1, autocast=None):
        for _ in range(steps):
            for part in range(accumulate):
                batch = self.batch(6 + part)
                (self.loss(batch, autocast) / accumulate).backward()
                (self.twin_loss(batch) / accumulate).backward()
            assert self.head.centers.grad is None
            self.step()

    def assert_equal(self, tolerance=1e-4):
        """The error is relative to how far the centres have moved."""
        assert relative_error(self.head.centers - self.start, self.twin_centers - self.start) < tolerance
        assert relative_error(self.body.weight, self.twin_body.weight) < tolerance
