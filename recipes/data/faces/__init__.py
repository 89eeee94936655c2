"""From photos to aligned faces: telling photos from crops, finding faces, choosing one, and cutting it."""
