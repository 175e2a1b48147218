"""Images, label tables, the table of samples, splits and the feature store. None depends on Lightning."""
