# fulgurite train recipe=face logger=csv
# The recipes always write metrics.csv; with this choice they log nowhere else.
_target_: lightning.pytorch.loggers.CSVLogger
save_dir: .
