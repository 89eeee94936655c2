# fulgurite train recipe=face schedule=cosine
# Half a cosine to 0. Call with (optimizer, total_steps=, steps_per_epoch=) and step it every batch.
_target_: fulgurite.recipes.training.schedule.warmup_then_decay
_partial_: true
decay: cosine
warmup_epochs: 2.0
decay_after_warmup: false  # false: the decay spans the whole run
