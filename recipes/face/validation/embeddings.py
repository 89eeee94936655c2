"""Score a run's validation pairs by cosine under any embedding function, without a Trainer."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from ...config.planning import Plan
from ...config.targets import OWN_CLASS
from ...data.images.sizes import ImageSizes
from ...data.loading.loaders import ImageLoader, ordered_batches
from ...training.components import build_data
from ..data import FaceData, checkpoint_arguments
from ..metrics import cosines
from ..verification import Verification


class ScoredPairs(NamedTuple):
    """One set's ``cosines``, float32 ``[P]``, and which pairs are the ``same``, bool ``[P]``, on the CPU.

    ``name`` is a ``.bin`` file's stem, or ``"validation"`` for held-out identities, a pair list or
    ``data.val_root``, or ``"built-in"`` for the generated faces.
    """

    name: str
    cosines: Tensor
    same: Tensor


def score_pair_sets(plan: Plan, embed: Callable[[Tensor], Tensor]) -> Iterator[ScoredPairs]:
    """Score each set of image pairs that ``eval`` would, the run's own first. Nothing is mirrored here.

    Without data, bare weights and a run on a user's ``dataset`` give none. Nor do ``data.ijb``,
    ``data.query`` and ``data.gallery``.

    Args:
        plan: Of any command that has a checkpoint.
        embed: From uint8 RGB ``[N, 3, H, W]`` on the CPU, at the decoded size, to ``[N, D]`` of any norm.

    Raises:
        UserError: The data that the settings name is gone or unusable.
    """
    data = build_data(plan, None, ImageSizes.of(plan.config), FaceData, **checkpoint_arguments(plan))
    checkpoint = plan.checkpoint
    if data.is_built_in and checkpoint and (checkpoint.is_bare or f"dataset{OWN_CLASS}" in checkpoint.values):
        return
    data.prepare(training=False, only_pairs=True)
    for val_set in data.sets:
        pairs, images = val_set.protocol, val_set.parts[0].images
        assert isinstance(pairs, Verification)
        name = val_set.name or ("built-in" if data.is_built_in else "validation")
        batches = ordered_batches(len(images), data.batch_size, 0, 1)
        loader = ImageLoader(images, batches, data.tally, workers=data.workers(), pin=False)
        with torch.no_grad():
            progress = tqdm(loader, desc=f"Embedding {name}", unit="batch", delay=2, leave=False)
            embeddings = torch.cat([torch.as_tensor(embed(pixels)).float().cpu() for pixels, _ in progress])
        yield ScoredPairs(name, cosines(normalize(embeddings), pairs.pairs), pairs.same)
