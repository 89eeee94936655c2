"""Read detection data sets. ``collection.read_collection`` runs these steps:

1. ``formats`` parses VOC, COCO, CSV or class folders into the ``entries`` that all of them share.
2. ``splits`` chooses the training and the validation split.
3. ``classes`` numbers the tags.
4. ``partition`` holds photos out, and keeps the two sides apart.
5. ``photo_builder`` opens the images, and fits the annotated boxes to them.

``inputs`` reads the photos that ``predict`` is given.
"""
