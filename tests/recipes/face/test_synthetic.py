import pytest
import torch
import torch.nn.functional as F

from fulgurite.recipes.backbones import SmallConvNet
from fulgurite.recipes.face.data import FaceData
from fulgurite.recipes.face.synthetic import unseen_faces


def test_faces_are_the_same_every_time_and_fit_any_size():
    first = unseen_faces((9, 60))[2].pixels
    torch.manual_seed(1)
    assert torch.equal(unseen_faces((9, 60))[2].pixels, first)
    assert first.shape == (600, 9, 60, 3)


@pytest.mark.slow
def test_strangers_are_hard_to_verify_until_a_network_has_learned():
    data = FaceData(root=None, image_size=(24, 24), batch_size=100)
    data.prepare(training=True)
    net, head = SmallConvNet(embedding_size=32, image_size=(24, 24), width=8), torch.nn.Linear(32, 500)

    @torch.no_grad()
    def accuracy():
        embeddings = F.normalize(torch.cat([net.eval()(x / 127.5 - 1) for x, _ in data.val_dataloader()]))
        scores = embeddings[data.verification.pairs].prod(1).sum(1)
        return ((scores > scores.median()) == data.verification.same).float().mean()

    assert accuracy() < 0.7
    optimizer = torch.optim.Adam([*net.train().parameters(), *head.parameters()], 0.01)
    for _ in range(3):
        for images, labels in data.train_dataloader():
            optimizer.zero_grad()
            F.cross_entropy(head(net(images / 127.5 - 1)), labels).backward()
            optimizer.step()
    assert accuracy() > 0.8
