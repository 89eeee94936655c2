"""The commands that read the detector's keys, where ``run/keys.py`` does not say or says otherwise."""

from ..config.keys import MEASURING, RUNNING, TRAINING, Readers

_COLLECTION = ("root", "val_root", "images", "train_split", "val_split", "holdout", "group_by", "limit")
_PROPOSING = (*MEASURING, "predict", "propose")

READERS: Readers = {
    **dict.fromkeys(("tags", "threshold", "draw"), ("predict",)),
    **{f"data.{name}": (*MEASURING, "propose") for name in _COLLECTION},
    **dict.fromkeys(("data.negative_tags", "data.max_proposals", "propose.max_side"), _PROPOSING),
    **dict.fromkeys(("data.proposals", "data.proposal_order"), (*MEASURING, "predict")),
    **dict.fromkeys(("data.scales", "data.max_side"), RUNNING),
    **dict.fromkeys(("model.dropout", "backbone.frozen", "backbone.lr_factor"), TRAINING),
    "test.eleven_point": MEASURING,
    **dict.fromkeys(("model", "test", "cscm=", "cscm.source", "refinement="), RUNNING),
    **{f"refinement.{name}": RUNNING for name in ("heads", "start_batch", "regression")},
    "cscm": MEASURING,  # for the pictures of its maps and weights
    **dict.fromkeys(("refinement", "solver", "data.difficult_tags"), TRAINING),
}
