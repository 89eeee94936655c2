"""Listing labelled images: folders, lists and RecordIO."""
