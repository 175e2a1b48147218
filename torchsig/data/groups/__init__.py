"""Detection of groups, by testing whether a column, a part of the path or the file order predicts nearest neighbors."""
