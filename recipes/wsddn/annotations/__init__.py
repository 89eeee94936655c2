"""Read detection data sets. ``collection.read_collection`` runs these steps:

1. ``formats`` parses each format into the ``entries`` that all of them share. ``names`` finds their photos.
2. ``splits`` chooses the training and the validation split.
3. ``classes`` numbers the tags.
4. ``drawn`` reads ``data.boxes``, and ``matching`` finds the photos that it means.
5. ``partition`` holds photos out, and keeps the two sides apart.
6. ``photo_builder`` opens the images, and fits the annotated boxes to them.

``inputs`` reads the photos that ``predict`` is given.
"""
