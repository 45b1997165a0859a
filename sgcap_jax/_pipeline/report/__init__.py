"""One HTML page that shows what a run says, and what it looked at."""
