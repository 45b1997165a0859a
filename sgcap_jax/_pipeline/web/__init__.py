"""The page and the JSON endpoint of `sgcap serve`."""
