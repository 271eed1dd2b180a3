"""Plugs packed layers into other libraries."""
