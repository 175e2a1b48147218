"""The rows of ``extract`` and ``predict``: computing them in shards, storing them in parts, and reusing them."""
