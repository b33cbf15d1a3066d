"""Labelled pictures: readers, decoding and augmentation. `yolomods.data.discover.read_dataset` is the way in."""
