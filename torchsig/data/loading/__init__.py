"""Batched, parallel reading of images in workers and in the processes of a distributed job."""
