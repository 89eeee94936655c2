"""RecordIO files as the recipes read and write them. The format itself is in ``fulgurite.data``."""
