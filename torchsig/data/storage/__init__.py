"""Finding and reading images in directories, archives, Parquet files and manifests, locally or at fsspec URLs."""
