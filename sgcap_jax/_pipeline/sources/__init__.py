"""From photographs to regions and graphs, alike for `prepare` and for `caption`."""
