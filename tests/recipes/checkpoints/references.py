"""Other people's networks with random weights, spelt out key by key, and run without any of our modules."""

import math

import torch
import torch.nn.functional as F

R18 = [(64, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)]
R18 += [(128, 256, 2), (256, 256, 1), (256, 512, 2), (512, 512, 1)]  # each block's inputs, width and stride


class Plain:
    """Draws each weight when it is first used, so that running the network writes its state dict."""

    def __init__(self):
        self.weights, self.generator = {}, torch.Generator().manual_seed(0)

    def get(self, name, *shape, low=None):
        if name not in self.weights:
            numbers = torch.rand(shape, generator=self.generator)
            spread = 3 / math.sqrt(math.prod(shape[1:]))
            self.weights[name] = (
                (numbers - 0.5) * (spread if shape[1:] else 0.2) if low is None else numbers + low
            )
        return self.weights[name]

    def conv(self, x, name, width, size, stride=1):
        return F.conv2d(x, self.get(f"{name}.weight", width, x.shape[1], size, size), None, stride, size // 2)

    def linear(self, x, name, width, bias=True):
        y = x @ self.get(f"{name}.weight", width, x.shape[-1]).T
        return y + self.get(f"{name}.bias", width) if bias else y

    def batch_norm(self, x, name, affine=True, eps=1e-5):
        width, x = x.shape[1], x.transpose(1, -1)
        self.weights[f"{name}.num_batches_tracked"] = torch.tensor(7)
        variance = self.get(f"{name}.running_var", width, low=0.5)
        x = (x - self.get(f"{name}.running_mean", width)) / (variance + eps).sqrt()
        return (self.scale_and_shift(x, name) if affine else x).transpose(1, -1)

    def layer_norm(self, x, name):
        x = x - x.mean(-1, keepdim=True)
        return self.scale_and_shift(x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt(), name)

    def scale_and_shift(self, x, name):
        return x * self.get(f"{name}.weight", x.shape[-1], low=0.5) + self.get(f"{name}.bias", x.shape[-1])

    def prelu(self, x, name):
        return torch.where(x > 0, x, x * self.get(f"{name}.weight", x.shape[1])[:, None, None])


class AdaFace(Plain):
    def __call__(self, x):
        x = self.batch_norm(self.conv(x, "input_layer.0", 64, 3), "input_layer.1")
        x = self.prelu(x, "input_layer.2")
        for number, (inputs, width, stride) in enumerate(R18):
            res, short = f"body.{number}.res_layer", f"body.{number}.shortcut_layer"
            y = self.batch_norm(self.conv(self.batch_norm(x, f"{res}.0"), f"{res}.1", width, 3), f"{res}.2")
            y = self.batch_norm(
                self.conv(self.prelu(y, f"{res}.3"), f"{res}.4", width, 3, stride), f"{res}.5"
            )
            if inputs == width:
                x = y + x[:, :, ::stride, ::stride]
            else:
                x = y + self.batch_norm(self.conv(x, f"{short}.0", width, 1, stride), f"{short}.1")
        x = self.linear(self.batch_norm(x, "output_layer.0").flatten(1), "output_layer.3", 10)
        return self.batch_norm(x, "output_layer.4", affine=False)


class Transformer(Plain):
    def __call__(self, x, patch=9, width=16, heads=8):
        side, each = 112 // patch, width // heads
        patches = F.unfold(x, patch, stride=patch).transpose(1, 2)
        kernel = self.get("patch_embed.proj.weight", width, 3, patch, patch)
        x = patches @ kernel.flatten(1).T + self.get("patch_embed.proj.bias", width)
        x = x + self.get("pos_embed", 1, side * side, width)
        self.get("mask_token", 1, 1, width)
        for block in ("blocks.0", "blocks.1"):
            qkv = self.linear(
                self.layer_norm(x, f"{block}.norm1"), f"{block}.attn.qkv", 3 * width, bias=False
            )
            answers = []
            for start in range(0, width, each):
                query, key, value = (qkv[..., n * width + start :][..., :each] for n in range(3))
                answers.append((query @ key.mT / math.sqrt(each)).softmax(-1) @ value)
            x = x + self.linear(torch.cat(answers, -1), f"{block}.attn.proj", width)
            self.get(f"{block}.mlp.fc1.bias", 4 * width, low=0).copy_(torch.linspace(-2, 8, 4 * width))
            hidden = self.linear(self.layer_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1", 4 * width)
            x = x + self.linear(hidden.clamp(0, 6), f"{block}.mlp.fc2", width)
        x = self.linear(self.layer_norm(x, "norm").flatten(1), "feature.0", width, bias=False)
        x = self.linear(self.batch_norm(x, "feature.1", eps=2e-5), "feature.2", 10, bias=False)
        return self.batch_norm(x, "feature.3", eps=2e-5)


def inputs_of(pixels, mean=127.5, std=127.5, bgr=False):
    """From uint8 RGB ``[N, H, W, 3]``."""
    images = ((torch.from_numpy(pixels) - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    return images.flip(1) if bgr else images
