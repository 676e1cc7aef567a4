"""Forecasts of many time series from their own past, by one model that they share."""
