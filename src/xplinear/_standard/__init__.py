"""The definitions: plain functions over an array API namespace `xp`, and the routes to them."""
