"""The commands that read the classify recipe's keys, where ``run/keys.py`` does not say or says otherwise."""

from ..config.keys import MEASURING, RUNNING, Readers

READERS: Readers = {
    "top": ("predict",),
    **dict.fromkeys(("data.image_size", "data.fit", "data.oversample"), RUNNING),
    "augment=": RUNNING,  # an option that crops has images decoded larger
    **dict.fromkeys(("loss=", "margin=", "margin.scale", "margin.sub_centers"), RUNNING),
    **dict.fromkeys(("loss", "margin"), MEASURING),
}
