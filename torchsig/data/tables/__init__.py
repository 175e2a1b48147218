"""Reading of labels, groups and predefined splits from tables and directory layouts."""
