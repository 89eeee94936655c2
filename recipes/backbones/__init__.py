"""Networks that turn images ``[B, 3, H, W]`` into embeddings ``[B, embedding_size]``."""

from fulgurite.models import IResNet

from .mobilefacenet import MobileFaceNet
from .small_convnet import SmallConvNet
from .timm_embedder import TimmEmbedder

__all__ = ["IResNet", "MobileFaceNet", "SmallConvNet", "TimmEmbedder"]
