"""What a run logs, and what is made of that: tables, plots, the search for a spike, and other loggers."""
