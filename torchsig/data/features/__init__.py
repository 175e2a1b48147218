"""Running a module over images, and storing the features of a frozen descriptor."""
