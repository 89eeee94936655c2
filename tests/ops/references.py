"""Slow, literal statements of the ops, in float64."""

import itertools
import math

import torch

from fulgurite import AugmentParams


def random_params(count, channels, size, device="cpu", elastic=True):
    return AugmentParams(
        angle=torch.randn(count).to(device) * 0.4,
        translate=torch.randn(count, 2).to(device) * 1.5,
        scale=torch.rand(count, 2).to(device) * 0.6 + 0.7,
        flip=torch.arange(count, device=device) % 2 == 0,
        color=torch.randn(count, channels, 4).to(device) * 0.1,
        displacement=torch.randn(count, 2, *size).to(device) if elastic else None,
    )


def augment(images, params, size):
    count, channels, image_height, image_width = images.shape
    height, width = size
    pixels = images.double().cpu() / (255 if images.dtype == torch.uint8 else 1)
    color = params.color.double().cpu()
    top, left = math.floor((height - image_height) / 2), math.floor((width - image_width) / 2)
    cells = list(itertools.product(range(height), range(width)))
    canvas = torch.zeros(count, channels, height, width, dtype=torch.float64)
    for row, column in cells:
        if 0 <= row - top < image_height and 0 <= column - left < image_width:
            canvas[:, :, row, column] = pixels[:, :, row - top, column - left]
        x = canvas[:, :, row, column]
        x += (
            color[..., 0]
            + color[..., 1] * x
            + color[..., 2] * (row - height / 2)
            + color[..., 3] * (column - width / 2)
        )

    output = torch.zeros_like(canvas)
    field = torch.zeros(count, 2, *size) if params.displacement is None else params.displacement.cpu()
    for n in range(count):
        cos, sin = math.cos(params.angle[n]), math.sin(params.angle[n])
        (tx, ty), (sx, sy), flip = (
            params.translate[n].tolist(),
            params.scale[n].tolist(),
            bool(params.flip[n]),
        )
        for row, column in cells:
            p, q = (column - width / 2 - tx) / sx, (row - height / 2 - ty) / sy
            dx, dy = field[n, :, row, column].tolist()
            u, v = p * cos + q * sin + width / 2 + dx, q * cos - p * sin + height / 2 + dy
            if 0 <= u < width and 0 <= v < height:
                output[n, :, row, width - 1 - column if flip else column] = bilinear(canvas[n], u, v)
    return output


def bilinear(image, u, v):
    height, width = image.shape[1:]
    return sum(
        (1 - abs(u - x)) * (1 - abs(v - y)) * image[:, min(max(y, 0), height - 1), min(max(x, 0), width - 1)]
        for x in (math.floor(u), math.floor(u) + 1)
        for y in (math.floor(v), math.floor(v) + 1)
    )


def margin(cosine, m1=1.0, m2=0.0, m3=0.0, slope="clamped"):
    """The value and the slope for one target cosine."""
    cosine = min(max(cosine, -1 + 1e-4), 1 - 1e-4)
    angle = min(max(m1 * math.acos(cosine) + m2, 0), math.pi - 1e-4)
    true_slope = m1 * math.sin(angle) / math.sqrt(1 - cosine**2)
    return math.cos(angle) - m3, 1.0 if slope == "unit" else min(max(true_slope, 0), 2)


def margin_softmax(embeddings, centers, labels, upstream, scale=64.0, **margins):
    """Each row's loss, and the gradients of their sum weighted by ``upstream``."""
    embeddings, centers = (x.detach().double().cpu().requires_grad_() for x in (embeddings, centers))
    cosine = (embeddings / embeddings.norm(dim=1, keepdim=True)) @ (
        centers / centers.norm(dim=1, keepdim=True)
    ).T
    losses, gradient = torch.zeros(len(labels), dtype=torch.float64), torch.zeros_like(cosine)
    for row, (label, weight) in enumerate(zip(labels.tolist(), upstream.tolist(), strict=True)):
        if label < 0:
            continue
        value, slope = margin(cosine[row, label].item(), **margins)
        odds = (scale * (cosine[row].detach() - value)).exp()
        odds[label] = 0
        losses[row] = odds.sum().log1p()
        gradient[row] = weight * scale * odds / (1 + odds.sum())
        gradient[row, label] = -slope * gradient[row].sum()
    return losses, *torch.autograd.grad(cosine, (embeddings, centers), gradient)


def margined(cosine, m1=1.0, m2=0.0, m3=0.0, slope="clamped"):
    """:func:`margin` on a float64 scalar, for autograd: m2 and m3 get their true derivatives."""
    angle = m1 * math.acos(min(max(cosine.item(), -1 + 1e-4), 1 - 1e-4)) + torch.as_tensor(m2).double()
    steepness = margin(cosine.item(), m1, torch.as_tensor(m2).item(), 0, slope)[1]
    return angle.clamp(0, math.pi - 1e-4).cos() - m3 + steepness * (cosine - cosine.detach())


def class_cosines(embeddings, centers, sub_centers=1):
    cosine = (embeddings @ centers.T) / (embeddings.norm(dim=1)[:, None] * centers.norm(dim=1))
    return torch.stack([cosine[:, member::sub_centers] for member in range(sub_centers)]).amax(0)


def head_losses(embeddings, centers, labels, m2, m3, scale=64.0, sub_centers=1, classes=None, **margins):
    """Each row's loss, for autograd, with an m2 and m3 a row; over the listed ``classes``, or all."""
    losses = []
    for row, label in enumerate(labels.tolist()):
        if label < 0:
            losses.append(embeddings.new_zeros(()))
            continue
        cosine = class_cosines(embeddings[row : row + 1], centers, sub_centers)[0]
        target = margined(cosine[label], m2=m2[row], m3=m3[row], **margins)
        negatives = [other for other in classes or range(len(cosine)) if other != label]
        losses.append((scale * (cosine[negatives] - target)).exp().sum().log1p())
    return torch.stack(losses)


def in_float64(*tensors):
    return [x.detach().double().cpu().requires_grad_() for x in tensors]


def random_regions(images, classes, size, boxes):
    """Blocky maps, labels, predictions, and rois on half pixels of which some are invalid."""
    height, width = size
    coarse = torch.randn(images, classes, height // 4 + 1, width // 4 + 1) * 0.12
    maps = coarse.repeat_interleave(4, 2).repeat_interleave(4, 3)[..., :height, :width]
    corners = (torch.rand(boxes, 2, 2) * torch.tensor([width + 1, height + 1]) - 1).sort(1).values
    rois = torch.cat([torch.randint(max(images, 1), (boxes, 1)), (corners.flatten(1) * 2).round() / 2], 1)
    return maps, (torch.rand(images, classes) < 0.7).float(), torch.rand(images, classes), rois


def _round(x):
    return int(math.copysign(math.floor(abs(x) + 0.5), x))


def _box_score(foreground, corners, context_scale, power):
    height, width = foreground.shape
    x1, y1, x2, y2 = map(_round, corners)
    if not (0 <= x1 < x2 < width and 0 <= y1 < y2 < height):
        return None

    def pixels(resize):
        across, down = (
            resize(torch.tensor(float(side)), context_scale).item() / 2 for side in (x2 - x1, y2 - y1)
        )
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        inside = torch.zeros_like(foreground)
        inside[
            _round(max(y - down, 0)) : _round(y + down) + 1,
            _round(max(x - across, 0)) : _round(x + across) + 1,
        ] = 1
        return inside

    def density(ring):
        return (foreground & ring).sum().item() / max(ring.sum().item(), 1) ** power

    box = pixels(lambda side, _: side)
    return density(box & ~pixels(torch.div)) - density(pixels(torch.mul) & ~box)


def cscm_weights(maps, labels, predictions, rois, fg_threshold=0.1, context_scale=1.8, area_sqrt=True):
    weights = torch.ones(len(rois), maps.shape[1], dtype=torch.float64)
    for image, kind in (labels >= 0.5).nonzero().tolist():
        foreground = maps[image, kind].float().abs().cpu() >= fg_threshold
        rows = [row for row, roi in enumerate(rois.tolist()) if roi[0] == image]
        scores = [
            _box_score(foreground, rois[row, 1:].tolist(), context_scale, 0.5 if area_sqrt else 1)
            for row in rows
        ]
        valid = [0] + [score for score in scores if score is not None]
        if max(valid) > 0:
            for row, score in zip(rows, scores, strict=True):
                relative = -1 if score is None else score / (max(valid) if score >= 0 else -min(valid))
                weights[row, kind] = predictions[image, kind].item() * (relative - 1) + 1
    return weights
