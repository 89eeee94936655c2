"""The LightningModule that the recipes extend, the Trainer's set-up, and its callbacks."""
