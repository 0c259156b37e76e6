"""Sample size planning and trade-off forecasts, by simulated calibrations."""
