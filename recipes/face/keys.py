"""The commands that read the face recipe's keys, where ``run/keys.py`` does not say or says otherwise."""

from ..config.keys import MEASURING, RUNNING, TRAINING, Readers

_THRESHOLDS = (*MEASURING, "export")  # which measures them on eval's pairs

READERS: Readers = {
    "landmarks": ("predict", "pack"),
    "measure": ("export",),
    "mirror": RUNNING,
    "data.image_size": (*RUNNING, "pack"),
    **dict.fromkeys(("data.root", "data.val_root", "data.pairs"), (*_THRESHOLDS, "pack")),
    **dict.fromkeys(("data.bins", "data.holdout", "data.cache_gib", "verification.fars"), _THRESHOLDS),
    "verification": MEASURING,
    **dict.fromkeys(
        ("data.batch_size", "trainer.accelerator", "trainer.devices", "trainer.precision"), RUNNING
    ),
    "trainer=": RUNNING,
    **dict.fromkeys(("margin", "head", "weights", "finetune", "reference_batch"), TRAINING),
    **dict.fromkeys(("init", "sum_gradients", "fuse", "compile", "cuda_graphs"), TRAINING),
}
