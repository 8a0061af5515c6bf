"""The back end for URLs: object stores, web servers and whatever else fsspec reaches.

An open file is pinned to one version of its object, and many ranges are fetched at once. There is
no mapping, lock or rename.
"""
