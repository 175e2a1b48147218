"""Finding the images that show the same pixels as another image."""
