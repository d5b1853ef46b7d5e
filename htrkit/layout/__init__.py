"""Page segmentation: line detection, polygons, regions and reading order."""
