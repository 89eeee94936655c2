"""Networks that turn images ``[B, 3, H, W]`` into embeddings ``[B, embedding_size]``."""

from fulgurite.models import IResNet

from .irnet import IRNet
from .mobilefacenet import MobileFaceNet
from .small_convnet import SmallConvNet
from .timm_embedder import TimmEmbedder
from .vit import ViT

__all__ = ["IRNet", "IResNet", "MobileFaceNet", "SmallConvNet", "TimmEmbedder", "ViT"]
