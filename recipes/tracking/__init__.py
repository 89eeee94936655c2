"""A run's metrics, plots and tables, in its folder and in its logger."""
