"""Any timm model as an embedding network."""

import difflib

import torch
from torch import Tensor, nn

from ..errors import UserError


def _create_trunk(name: str, image_size: tuple[int, int], pretrained: bool) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise UserError(
            f"The backbone {name} needs timm. In Fulgurite's folder, run: pip install '.[timm]'\n"
            "Or start a new run without it: backbone=iresnet18, or backbone=small for small images."
        ) from None

    name = name.removeprefix("timm/")  # as the Hugging Face Hub lists them
    if ":" not in name and not timm.is_model(name):  # a colon marks a source, such as hf-hub:
        near = difflib.get_close_matches(name.lower(), timm.list_models(), n=5)
        hint = f"Did you mean {', '.join(near)}?" if near else "timm.list_models() gives the names."
        raise UserError(f"timm has no model named {name!r}. {hint}")
    try:
        try:
            # Transformers size their position tables from img_size; most convnets refuse the argument.
            return timm.create_model(name, pretrained=pretrained, num_classes=0, img_size=image_size)
        except TypeError:
            return timm.create_model(name, pretrained=pretrained, num_classes=0)
    except Exception as error:  # a download fails with the types of whichever HTTP client the Hub uses
        cure = "Check the name and data.image_size."
        if pretrained:
            cure += (
                " Pretrained weights need the network once, or a copy of ~/.cache/huggingface."
                "\nTo train from random weights instead, set backbone.pretrained=false."
            )
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"timm could not build {name} for {image_size[0]}×{image_size[1]} images: {reason}\n{cure}"
        ) from error


class TimmEmbedder(nn.Module):
    """Map images ``[B, 3, H, W]`` to ``[B, embedding_size]``: pooled features, a linear layer, BatchNorm.

    Args:
        name: As for ``timm.create_model``.
        embedding_size: Width of the output.
        image_size: ``(H, W)``.
        pretrained: Start from timm's published weights, which it downloads once.

    Attributes:
        mean, std: The normalisation that those weights were trained with, for red, green and blue.
    """

    def __init__(
        self,
        name: str,
        *,
        embedding_size: int = 512,
        image_size: tuple[int, int] = (112, 112),
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        height, width = image_size
        self.trunk = _create_trunk(name, (height, width), pretrained)
        published = getattr(self.trunk, "pretrained_cfg", {})
        self.mean, self.std = (list(published.get(name, [0.5])) for name in ("mean", "std"))
        # num_features is not the output's width where the head has a hidden layer, so measure it.
        # This also finds a size that the model cannot take before training starts.
        try:
            with torch.no_grad():
                features = self.trunk.eval()(torch.zeros(1, 3, height, width)).shape[1]
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"timm's {name} cannot take {height}×{width} images: {error}\n"
                "Set data.image_size to a size that it was designed for, or choose another model."
            ) from error
        self.trunk.train()
        self.fc = nn.Linear(features, embedding_size, bias=False)
        self.features = nn.BatchNorm1d(embedding_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.fc(self.trunk(images)))
