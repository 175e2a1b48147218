"""One reader for each table file format. Each returns the rows of the file as text cells."""
